# The demo as a job of KubeRay 1.5.1 or later, on a head and two workers with a GPU each:
#   kubectl apply -f docker/rayjob.yaml
# Set `image` to where your cluster can pull it. With no GPUs, use the CPU image and delete nvidia.com/gpu.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gradhooks-demo
spec:
  entrypoint: gradhooks demo --address auto --out /home/trainer/runs/demo
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600 # time to `kubectl cp` the run folder from the head
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
      containers:
        - name: submitter
          image: &image gradhooks:cuda
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            limits:
              cpu: "1"
              memory: 1Gi
  rayClusterSpec:
    rayVersion: 2.61.0 # the image's
    # The operator makes a token, gives it to each pod, and sends it when it asks for the job's status.
    # It would not send one that was set in `env`.
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # leaves the ranks to the workers
        object-store-memory: &object-store "500000000" # it carries the job's files, 256 MiB at most
      template:
        spec:
          securityContext: *user
          containers:
            - name: head
              image: *image
              securityContext: *unprivileged
              resources:
                limits:
                  cpu: "2"
                  memory: 8Gi
              volumeMounts: &mounts
                - name: shared-memory
                  mountPath: /dev/shm
          volumes:
            - name: shared-memory
              emptyDir:
                medium: Memory
                sizeLimit: 1Gi
    workerGroupSpecs:
      - groupName: trainers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          object-store-memory: *object-store
        template:
          spec:
            securityContext: *user
            tolerations:
              - key: nvidia.com/gpu
                operator: Exists
                effect: NoSchedule
            containers:
              - name: worker
                image: *image
                securityContext: *unprivileged
                env:
                  - name: RAY_worker_niceness # ranks inherit it, and Ray's default is 15
                    value: "0"
                # Room for one rank and its data loaders. Ray takes its counts of CPUs and GPUs from here.
                resources:
                  limits:
                    nvidia.com/gpu: 1
                    cpu: "4"
                    memory: 16Gi # what is in /dev/shm counts towards this
                volumeMounts: *mounts
            volumes:
              - name: shared-memory
                emptyDir:
                  medium: Memory
                  sizeLimit: 8Gi
