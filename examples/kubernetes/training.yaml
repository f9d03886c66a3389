# Runs train.py on two pods with one GPU each, over the fastest network that connects them.
#   kubectl apply -f training.yaml
apiVersion: v1
kind: Service
metadata:
  name: training
spec:
  clusterIP: None
  # Without this, pod 0's name does not resolve until the pod is ready.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: training
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  completionMode: Indexed
  completions: 2 # equal to --nnodes below
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: training # the Service's name, from which netpick derives the master's
      restartPolicy: Never
      containers:
        - name: train
          image: registry.example.com/netpick-example # built from the Containerfile
          # --timeout covers a slow image pull. By default netpick waits 60 s for a pod, and then selects no network.
          command: [netpick, run, --nnodes, "2", --timeout, "600", --, torchrun, --nproc-per-node, "1", train.py]
          resources:
            limits:
              nvidia.com/gpu: 1
