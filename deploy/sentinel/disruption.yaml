# A failover needs two Sentinels, and a write needs a replica.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: redis }
spec:
  maxUnavailable: 1
  selector: { matchLabels: { app: redis } }
