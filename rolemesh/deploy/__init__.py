"""Writes the files that deploy a project with Docker Compose or Kubernetes."""
