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
    # The launcher fails if the workers' names do not resolve yet. Any failure starts the job again.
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
              command:
                [roundelrun, -np, "4", --hostfile, /etc/mpi/hostfile, -p, "22", python, train.py]
              env:
                # A worker's CPUs divided by its slots. A pod sees all cores of its node.
                - {name: OMP_NUM_THREADS, value: "1"}
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: your-image
              # sshd would refuse the operator's key, whose folder everyone may write to. The port
              # is named, because the operator's own base image changes the default.
              command:
                - sh
                - -c
                - mkdir -p /run/sshd && exec /usr/sbin/sshd -De -p 22 -o StrictModes=no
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
