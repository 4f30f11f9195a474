"""Runs a Dockerfile's steps in a root from debootstrap, to check them where there is no Docker engine.

As root, from the repository's root:

    debootstrap --variant=minbase bookworm /tmp/root
    unshare --mount python3 docker/replay.py /tmp/root docker/Dockerfile.cpu [NAME=VALUE ...]

It ends by running the image's command as the image's user. Each NAME=VALUE overrides an ARG, or adds a
variable. Only the instructions that our Dockerfiles use are known.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template


class Image:
    def __init__(self, root: Path, overrides: dict[str, str]) -> None:
        self.root, self.overrides = root, overrides
        self.env = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        self.settings = {"USER": "0:0", "WORKDIR": "/", "ENTRYPOINT": "[]"}

    def apply(self, instruction: str, rest: str) -> None:
        if instruction in ("ENV", "ARG"):
            self.env |= dict(pair.split("=", 1) for pair in Template(rest).substitute(self.env).split())
        elif instruction == "RUN":
            self.run(["sh", "-c", rest])
        elif instruction == "COPY":
            *sources, target = rest.split()
            self.copy(sources, self.root / target.lstrip("/"))
        elif instruction in ("FROM", "USER", "WORKDIR", "ENTRYPOINT", "CMD"):
            self.settings[instruction] = rest
        else:
            sys.exit(f"unknown instruction {instruction}")

    def copy(self, sources: list[str], target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for source in map(Path, sources):
            if source.is_dir():
                shutil.copytree(
                    source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "*.pyc")
                )
            else:
                shutil.copy(source, target)

    def run(self, command: list[str]) -> None:
        variables = [f"{name}={value}" for name, value in (self.env | self.overrides).items()]
        chroot = ["chroot", f"--userspec={self.settings['USER']}", str(self.root)]
        env = ["env", "-i", f"--chdir={self.settings['WORKDIR']}", *variables]
        subprocess.run([*chroot, *env, *command], check=True)


def main(root: str, dockerfile: str, *overrides: str) -> None:
    for folder in ("/proc", "/dev", "/sys"):
        subprocess.run(["mount", "--rbind", folder, root + folder], check=True)
    for file in ("/etc/hosts", "/etc/resolv.conf"):  # an engine provides these
        shutil.copy(file, root + file)
    image = Image(Path(root), dict(pair.split("=", 1) for pair in overrides))
    text = re.sub(r"(?m)^#.*\n", "", Path(dockerfile).read_text()).replace("\\\n", "")
    for line in filter(None, text.splitlines()):
        print(f"==> {line}", flush=True)
        image.apply(*line.split(" ", 1))
    image.run(json.loads(image.settings["ENTRYPOINT"]) + json.loads(image.settings["CMD"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
