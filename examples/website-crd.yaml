# The kind that website.py and go/website manage. The Rust operator prints its own with --print-crds.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: websites.example.com
spec:
  group: example.com
  names: {kind: Website, plural: websites, singular: website}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [image, replicas, pages]
              properties:
                image: {type: string}
                replicas: {type: integer, format: int32}
                pages: {type: object, additionalProperties: {type: string}}
                secret: {type: string}
                expose: {type: boolean}
            status:
              type: object
              properties:
                ready: {type: integer}
                conditions:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
