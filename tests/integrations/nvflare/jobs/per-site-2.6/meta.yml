name: per-site
min_clients: 2
deploy_map:
  hub: [server]
  north: [oslo]
  south: [rome]
