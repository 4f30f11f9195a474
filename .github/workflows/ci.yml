name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: Python ${{ matrix.python }}, torch ${{ matrix.torch || 'default, lint and the simulator' }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "" }
          - { python: "3.11", torch: "2.11.0" }
          - { python: "3.11", torch: "2.16.0" }
          - { python: "3.14", torch: "2.16.0" } # the newest Python that Ray has wheels for
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: python:${{ matrix.python }}-bookworm
      # The cluster and slow-link tests make network namespaces.
      options: --privileged --init --shm-size 2g
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      TORCH: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run

  simulator:
    name: The gpu tests on the simulator, with the newest torch
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size 2g
    env:
      CUDA_TORCH: "2.16.*"
    steps:
      - run: apt-get update -qq && apt-get install -y -qq iproute2 strace
      - uses: actions/checkout@v4
      - run: bash tests/cudasim/check

  install:
    name: ${{ matrix.command }} on Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: .ci/floors }
          - { python: "3.11", command: .ci/demo wheel torch==2.13.0+cpu }
          - { python: "3.15", command: .ci/demo git torch==2.16.0+cpu } # with no Ray
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --privileged --init --shm-size 2g
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - run: apt-get update -qq && apt-get install -y -qq iproute2 strace
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: bash ${{ matrix.command }}
