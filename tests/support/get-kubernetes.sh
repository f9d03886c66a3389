#!/bin/sh
# Installs conda-forge's Kubernetes control plane under .cache/kubernetes, once.
exec sh "$(dirname "$0")/get-conda.sh" kubernetes kube-apiserver kubernetes-server kubernetes-client etcd openssl
