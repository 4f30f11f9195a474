# The demo as a KubeRay job, on a head and two workers:
#   kubectl create secret generic gradhooks-ray-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f docker/rayjob.yaml
# Set `image` to where your cluster can pull it. For GPUs, use the CUDA image, and add nvidia.com/gpu to the
# workers' limits.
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
          image: &image gradhooks:cpu
          env: &token
            - name: RAY_AUTH_MODE
              value: token
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef:
                  name: gradhooks-ray-token
                  key: token
  rayClusterSpec:
    rayVersion: 2.61.0
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # leaves the ranks to the workers
      template: &pod
        spec:
          securityContext: *user
          containers:
            - name: ray
              image: *image
              env: *token
              securityContext:
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              resources:
                limits:
                  cpu: "2"
                  memory: 4Gi
              volumeMounts:
                - name: shared-memory
                  mountPath: /dev/shm
          volumes:
            - name: shared-memory
              emptyDir:
                medium: Memory
                sizeLimit: 2Gi
    workerGroupSpecs:
      - groupName: trainers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template: *pod
