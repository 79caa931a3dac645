"""This package writes the files that deploy a project with Docker Compose or Kubernetes."""
