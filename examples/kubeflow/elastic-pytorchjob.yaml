# A manifest for `kubectl create -f`. With an elastic policy, `distcore run` hands the job to torchrun.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: elastic
spec:
  nprocPerNode: "1"
  elasticPolicy: {minReplicas: 2, maxReplicas: 4, maxRestarts: 3, rdzvConf: [{key: last_call_timeout, value: "1"}]}
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: pytorch
              image: example.com/team/trainer:1.0
              command: [python, -m, distcore, run]
              args: [--backend=torch, --accelerator=cpu, --set=batch.global_size=24, train.py]
              volumeMounts: [{name: shared-memory, mountPath: /dev/shm}]
          volumes: [{name: shared-memory, emptyDir: {medium: Memory}}]
