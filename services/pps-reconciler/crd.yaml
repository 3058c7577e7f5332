apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: persistentpodstates.apps.kruise.io
spec:
  group: apps.kruise.io
  scope: Namespaced
  names:
    kind: PersistentPodState
    listKind: PersistentPodStateList
    plural: persistentpodstates
    singular: persistentpodstate
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Kind, type: string, jsonPath: .spec.targetRef.kind}
        - {name: Workload, type: string, jsonPath: .spec.targetRef.name}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Remembers where each pod of a workload ran, so that a later pod of the same name goes back there.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [targetRef]
              properties:
                targetRef:
                  description: The workload, in this namespace. It cannot be changed.
                  type: object
                  required: [apiVersion, kind, name]
                  properties:
                    apiVersion: {type: string}
                    kind: {type: string}
                    name: {type: string}
                requiredPersistentTopology:
                  description: Node labels whose recorded values go into a new pod's nodeSelector.
                  type: object
                  required: [nodeTopologyKeys]
                  properties:
                    nodeTopologyKeys:
                      type: array
                      items: {type: string}
                preferredPersistentTopology:
                  description: Each entry becomes one preferred node affinity term of a new pod.
                  type: array
                  items:
                    type: object
                    required: [weight, preference]
                    properties:
                      weight:
                        description: From 1 to 100.
                        type: integer
                        format: int32
                      preference:
                        type: object
                        required: [nodeTopologyKeys]
                        properties:
                          nodeTopologyKeys:
                            type: array
                            items: {type: string}
                persistentPodAnnotations:
                  description: Pod annotations to save in the records.
                  type: array
                  items:
                    type: object
                    required: [key]
                    properties:
                      key: {type: string}
                persistentPodStateRetentionPolicy:
                  description: >-
                    WhenDeleted keeps records until the workload is deleted. WhenScaled, the default,
                    also drops those of pods that were scaled away.
                  type: string
            status:
              type: object
              required: [observedGeneration]
              properties:
                observedGeneration: {type: integer, format: int64}
                podStates:
                  description: One record for each pod name, taken while the pod was Ready.
                  type: object
                  additionalProperties:
                    type: object
                    properties:
                      nodeName: {type: string}
                      nodeTopologyLabels:
                        type: object
                        additionalProperties: {type: string}
                      annotations:
                        type: object
                        additionalProperties: {type: string}
