apiVersion: example.com/v1
kind: Website
metadata:
  namespace: default
  name: shop
spec:
  image: nginx
  replicas: 2
  expose: true
  secret: shop-keys
  pages:
    index.html: Welcome
    sale.html: Half price
