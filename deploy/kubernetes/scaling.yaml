# KEDA reads each pool's queue depth from the API, and scales to one pod per `targetValue` queued steps.
# Each pool keeps one pod, because the workers also fire timers and take over lost steps.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: { name: api }
spec:
  secretTargetRef: [{ parameter: token, name: synapse, key: SYNAPSE_API_TOKEN }]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: rules }
spec:
  scaleTargetRef: { name: rules }
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: metrics-api
      authenticationRef: { name: api }
      metadata:
        url: http://api.synapse.svc:8000/metrics
        authMode: bearer
        format: prometheus
        valueLocation: synapse_queue_depth{pool="rules"}
        targetValue: "100"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: llm }
spec:
  scaleTargetRef: { name: llm }
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: metrics-api
      authenticationRef: { name: api }
      metadata:
        url: http://api.synapse.svc:8000/metrics
        authMode: bearer
        format: prometheus
        valueLocation: synapse_queue_depth{pool="llm"}
        targetValue: "64"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: solver }
spec:
  scaleTargetRef: { name: solver }
  minReplicaCount: 1
  maxReplicaCount: 16
  triggers:
    - type: metrics-api
      authenticationRef: { name: api }
      metadata:
        url: http://api.synapse.svc:8000/metrics
        authMode: bearer
        format: prometheus
        valueLocation: synapse_queue_depth{pool="solver"}
        targetValue: "4"
