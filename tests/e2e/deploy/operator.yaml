# An outside operator with a token, a writable folder, a port and a webhook.
workers:
  shop:
    image: example.com/shop:1.0
    command: [/shop, serve]
    feeds: [{kind: ConfigMap, resource: configmaps, namespace: shop}]
    env:
      TOKEN: {valueFrom: {secretKeyRef: {name: shop-api, key: token}}}
    envFrom: [{configMapRef: {name: shop-settings}}]
    podLabels: {team: shop}
    volumes: [{name: scratch, emptyDir: {}}]
    volumeMounts: [{name: scratch, mountPath: /tmp}]
    ports: [{name: api, containerPort: 9000}]
    ingress: [{ports: [{port: 9000}]}]
    validatingWebhooks:
      - name: maps.shop.example.com
        path: /validate
        rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}]
        objectSelector: {matchLabels: {shop: "yes"}}
