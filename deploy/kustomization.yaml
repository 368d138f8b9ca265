# Apply with `kubectl apply --kustomize deploy`. docs/deployment.md lists the prerequisites.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# This name also appears in the metrics URL in kubernetes/scaling.yaml and in the API's --allow-host.
namespace: synapse

resources:
  - kubernetes/redis.yaml
  - kubernetes/synapse.yaml
  - kubernetes/scaling.yaml

# Uncomment this for three Redis servers under Sentinel instead of one:
# components: [sentinel]

images:
  - name: neuron-synapse
    newName: registry.example.com/neuron-synapse
    newTag: "0.1.0"

configMapGenerator:
  - name: redis
    files: [redis.conf]
  - name: settings
    literals:
      - WORKFLOWS=canary/canary.toml triage/triage.toml verified_solve/verified_solve.toml
      - SYNAPSE_MODEL=
      - SYNAPSE_BASE_URL=
