# PPO on four pods of four nodes each. It has not run on a real cluster.
# It needs an image with ding_like, a ReadWriteMany volume claim named `runs`, and a token:
#   kubectl create secret generic ditask --from-literal=token=$(openssl rand -hex 32)
apiVersion: v1
kind: Service
metadata:
  name: ppo
spec:
  clusterIP: None # gives each pod a name
  publishNotReadyAddresses: true
  selector:
    job-name: ppo
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ppo
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 20 # one failure ends all four pods, and each counts
  template:
    spec:
      subdomain: ppo
      restartPolicy: Never
      terminationGracePeriodSeconds: 60 # time to save
      containers:
        - name: ditask
          image: YOUR_IMAGE
          command: [sh, -c]
          args:
            - >-
              exec ditask train ppo --env CartPole-v1 --set env.num=56 --set collect.n_sample=1792
              --platform k8s --parallel-workers 4 --world-size 16 --topology star
              --start-timeout 600 --run-dir /runs/ppo
              $(test $JOB_COMPLETION_INDEX = 0 && test -f /runs/ppo/metrics.jsonl && echo --resume)
          env:
            - name: DITASK_TOKEN
              valueFrom:
                secretKeyRef: { name: ditask, key: token }
          resources:
            requests: { cpu: 4, memory: 2Gi }
          volumeMounts:
            - { name: runs, mountPath: /runs } # only the first pod writes there
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: runs
