# A patch for ../kubernetes/redis.yaml.
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: redis }
spec:
  replicas: 3
  podManagementPolicy: Parallel
  template:
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: { matchLabels: { app: redis } }
      containers:
        - name: redis
          args: [sh, /etc/redis/start.sh, redis]
          env:
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: SELF, value: $(POD).redis }
            - { name: PEERS, value: redis-0.redis redis-1.redis redis-2.redis }
        - name: sentinel
          image: redis:7.2
          args: [sh, /etc/redis/start.sh, sentinel]
          env:
            - { name: POD, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: SELF, value: $(POD).redis }
            - { name: PEERS, value: redis-0.redis redis-1.redis redis-2.redis }
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: synapse, key: REDIS_PASSWORD } }
          ports: [{ containerPort: 26379 }]
          readinessProbe:
            exec: { command: [sh, -c, redis-cli -p 26379 ping | grep -q PONG] }
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 64Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/redis }
            - { name: data, mountPath: /data }
---
apiVersion: v1
kind: Service
metadata: { name: redis }
spec:
  # A headless Service gives each pod a DNS name before it is ready. The pods need those names to start.
  clusterIP: None
  publishNotReadyAddresses: true
  ports: [{ name: redis, port: 6379 }, { name: sentinel, port: 26379 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: redis }
spec:
  ingress:
    - from:
        - podSelector: { matchLabels: { app: synapse } }
        - podSelector: { matchLabels: { app: redis } }
      ports: [{ port: 6379 }, { port: 26379 }]
