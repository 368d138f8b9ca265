# One List document, so that the later Deployments can use the first one's YAML anchors.
# The pools have no `replicas`, because scaling.yaml sets it. A shell splits $WORKFLOWS into its files.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: rules }
    spec:
      selector: { matchLabels: { app: synapse, component: rules } }
      template:
        metadata: { labels: { app: synapse, component: rules } }
        spec: &pod
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: { type: RuntimeDefault }
          volumes: [{ name: tmp, emptyDir: {} }]
          containers:
            - &container
              name: synapse
              image: neuron-synapse
              args: [sh, -c, exec synapse worker --pool rules $WORKFLOWS]
              envFrom: [{ configMapRef: { name: settings } }]
              env:
                - &redis-password
                  name: REDIS_PASSWORD
                  valueFrom: { secretKeyRef: { name: synapse, key: REDIS_PASSWORD } }
                - &redis-url
                  name: SYNAPSE_REDIS_URL
                  value: redis://:$(REDIS_PASSWORD)@redis:6379/0
                - name: SYNAPSE_API_KEY
                  valueFrom: { secretKeyRef: { name: synapse, key: SYNAPSE_API_KEY, optional: true } }
              resources:
                requests: { cpu: 250m, memory: 256Mi }
                limits: { memory: 1Gi }
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
              volumeMounts: [{ name: tmp, mountPath: /tmp }]

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: llm }
    spec:
      selector: { matchLabels: { app: synapse, component: llm } }
      template:
        metadata: { labels: { app: synapse, component: llm } }
        spec:
          <<: *pod
          containers:
            - <<: *container
              args: [sh, -c, exec synapse worker --pool llm $WORKFLOWS]

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: solver }
    spec:
      selector: { matchLabels: { app: synapse, component: solver } }
      template:
        metadata: { labels: { app: synapse, component: solver } }
        spec:
          <<: *pod
          containers:
            - <<: *container
              # The default concurrency is the node's core count, not the pod's. Each job may use 2 GiB.
              args: [sh, -c, exec synapse worker --pool solver --concurrency 2 $WORKFLOWS]
              resources:
                requests: { cpu: "2", memory: 1Gi }
                limits: { memory: 5Gi }

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: beat }
    spec:
      replicas: 1
      selector: { matchLabels: { app: synapse, component: beat } }
      template:
        metadata: { labels: { app: synapse, component: beat } }
        spec:
          <<: *pod
          containers:
            - <<: *container
              args: [sh, -c, exec synapse beat $WORKFLOWS]

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: api }
    spec:
      replicas: 2
      selector: { matchLabels: { app: synapse, component: api } }
      template:
        metadata: { labels: { app: synapse, component: api } }
        spec:
          <<: *pod
          containers:
            - <<: *container
              args:
                - sh
                - -c
                - >-
                  exec synapse serve --host 0.0.0.0 --port 8000
                  --allow-host api --allow-host api.synapse.svc $WORKFLOWS
              env:
                - *redis-password
                - *redis-url
                - name: SYNAPSE_API_TOKEN
                  valueFrom: { secretKeyRef: { name: synapse, key: SYNAPSE_API_TOKEN } }
              ports: [{ containerPort: 8000 }]
              readinessProbe:
                httpGet: { path: /healthz, port: 8000 }
                timeoutSeconds: 5

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: flower }
    spec:
      replicas: 1
      selector: { matchLabels: { app: synapse, component: flower } }
      template:
        metadata: { labels: { app: synapse, component: flower } }
        spec:
          <<: *pod
          containers:
            - <<: *container
              args: [synapse, flower, --host, 0.0.0.0, --port, "5555"]
              env:
                - *redis-password
                - *redis-url
                - name: SYNAPSE_FLOWER_PASSWORD
                  valueFrom: { secretKeyRef: { name: synapse, key: SYNAPSE_FLOWER_PASSWORD } }
              ports: [{ containerPort: 5555 }]

  - apiVersion: v1
    kind: Service
    metadata: { name: api }
    spec:
      selector: { app: synapse, component: api }
      ports: [{ port: 8000 }]

  - apiVersion: v1
    kind: Service
    metadata: { name: flower }
    spec:
      selector: { app: synapse, component: flower }
      ports: [{ port: 5555 }]
