# Four ranks in two pods, for Kubeflow's training operator: kubectl apply -f pytorchjob.yaml
#
# The image needs Roundel, PyTorch, and your train.py in /workspace.
# No real Kubernetes cluster has run this file.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          containers:
            - name: pytorch # The operator requires this name.
              image: your-image
              workingDir: /workspace
              # torchrun reads the other numbers from the operator's PET_ variables.
              command:
                - torchrun
                - --master-addr=$(MASTER_ADDR)
                - --master-port=$(MASTER_PORT)
                - train.py
              env:
                # For a command without torchrun: the pods may start minutes apart.
                - {name: ROUNDEL_START_TIMEOUT, value: "900"}
              resources:
                limits: {cpu: 2, memory: 4Gi} # For GPUs, add nvidia.com/gpu: 2.
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            # NCCL and PyTorch's data loaders need more than a container's default.
            - name: shm
              emptyDir: {medium: Memory}
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
