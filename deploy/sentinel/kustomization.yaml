# Replaces the single Redis with three, each with a Sentinel. Enable it in ../kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - disruption.yaml

configMapGenerator:
  - name: redis
    behavior: merge
    files: [start.sh]

patches:
  - path: redis.yaml
  - target: { kind: Deployment }
    patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: each }
      spec:
        template:
          spec:
            containers:
              - name: synapse
                env:
                  # Listed first, because $(NAME) can only refer to an earlier variable.
                  - name: REDIS_PASSWORD
                  - name: SYNAPSE_REDIS_URL
                    value: sentinel://:$(REDIS_PASSWORD)@redis-0.redis:26379,redis-1.redis:26379,redis-2.redis:26379/synapse/0
