# Needs the Secret `pcir`, and a bundle named `current` in pcir-models. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml, volumes.yaml]
