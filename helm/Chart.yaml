apiVersion: v2
name: rolemesh
description: A mesh of agents, with one Deployment for each role of its mesh.yaml.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
