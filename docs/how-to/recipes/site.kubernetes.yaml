# A site. It needs the secret `north-kit`, the claim `north-data`, and an image that the cluster can pull.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: north
spec:
  replicas: 1 # a site is one daemon, and a StatefulSet never runs two at once
  selector:
    matchLabels: {app: ccwf-north}
  template:
    metadata:
      labels: {app: ccwf-north}
    spec:
      automountServiceAccountToken: false # or a job's code could use it
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: site
          image: ccwf:0.2
          args: [site, /kit, --log-format, json]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kit, mountPath: /kit, readOnly: true}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm} # PyTorch's data loaders need more than the default 64 MiB
      volumes:
        - {name: kit, secret: {secretName: north-kit, defaultMode: 0440}}
        - {name: data, persistentVolumeClaim: {claimName: north-data, readOnly: true}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 50Gi}}
