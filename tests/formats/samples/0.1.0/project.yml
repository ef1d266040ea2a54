name: throw-away-keys-for-tests
participants:
  - {name: hub, type: server, host: 127.0.0.1}
  - {name: north, type: site, org: one}
  - {name: south, type: site, org: two}
  - {name: west, type: site, request: west/west.csr}
  - {name: ops@example.org, type: admin, org: one, role: project_admin}
