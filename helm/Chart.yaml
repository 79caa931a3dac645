apiVersion: v2
name: rolemesh
description: A mesh of agents, with one Deployment for each role of its mesh.yaml.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
