# Four ranks in two pods, for Kubeflow's MPI operator: kubectl apply -f mpijob.yaml
#
# The image needs Roundel, OpenSSH's client and server, and your train.py in /workspace.
# No real Kubernetes cluster has run this file.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: train
spec:
  slotsPerWorker: 2
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    # The launcher fails, and is started again, if the workers' names do not resolve yet.
    backoffLimit: 3
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: your-image
              workingDir: /workspace
              # -np is slotsPerWorker times the workers' replicas. The operator writes the hostfile.
              command: [roundelrun, -np, "4", --hostfile, /etc/mpi/hostfile, python, train.py]
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: your-image
              # sshd would refuse the operator's key, whose folder everyone may write to.
              command: [sh, -c, mkdir -p /run/sshd && exec /usr/sbin/sshd -De -o StrictModes=no]
              readinessProbe:
                tcpSocket: {port: 22}
              resources:
                limits: {cpu: 2, memory: 4Gi} # For GPUs, add nvidia.com/gpu: 2.
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            # Open MPI, NCCL and PyTorch's data loaders need more than a container's default.
            - name: shm
              emptyDir: {medium: Memory}
