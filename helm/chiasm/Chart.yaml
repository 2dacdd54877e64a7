apiVersion: v2
name: chiasm
description: Serves vision-language models behind autoscaled gRPC and HTTP endpoints, on KubeRay
type: application
version: 0.1.0
appVersion: "0.1.0"
