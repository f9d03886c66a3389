# Measures the network between two hosts before a job starts. It needs no GPU.
#   kubectl apply -f preflight.yaml && kubectl logs -f -l batch.kubernetes.io/job-name=preflight --tail=-1
apiVersion: v1
kind: Service
metadata:
  name: preflight
spec:
  clusterIP: None
  # Without this, pod 0's name does not resolve until the pod is ready.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: preflight
---
apiVersion: batch/v1
kind: Job
metadata:
  name: preflight
spec:
  completionMode: Indexed
  completions: 2 # equal to --nnodes below
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: preflight # the Service's name, from which netpick derives the master's
      restartPolicy: Never
      affinity:
        podAntiAffinity: # two pods on one host would measure no network
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  batch.kubernetes.io/job-name: preflight
      containers:
        - name: bench
          image: registry.example.com/netpick-example # built from the Containerfile
          command: [netpick, bench, --nnodes, "2", --timeout, "600"]
