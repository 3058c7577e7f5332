apiVersion: v2
name: kubebus
description: Kubernetes controllers as an event-driven pipeline over NATS JetStream
type: application
version: 0.1.0
appVersion: 0.1.0
# Webhook matchConditions, ValidatingAdmissionPolicy and the sleep hook.
kubeVersion: ">=1.30.0-0"
