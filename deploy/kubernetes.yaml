# Three nodes on a shared store. First create:
#   the ConfigMap `assent`, with assent.toml, whose `server.tls` names /etc/assent/tls/tls.crt and tls.key
#   the Secret `assent`, with the keys `store`, `token` and `keys`
#   the TLS Secret `assent-tls`
apiVersion: apps/v1
kind: Deployment
metadata:
  name: assent
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: assent}
  template:
    metadata:
      labels: {app: assent}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: assent}
      containers:
        - name: assent
          image: assent:0.1.0 # as you built and pushed it
          env:
            - {name: ASSENT_CONFIG, value: /etc/assent/config/assent.toml}
            - {name: ASSENT_KEY_FILE, value: /etc/assent/secret/keys}
            - name: ASSENT_STORE
              valueFrom:
                secretKeyRef: {name: assent, key: store}
            - name: ASSENT_TOKEN
              valueFrom:
                secretKeyRef: {name: assent, key: token}
          ports:
            - {name: api, containerPort: 7410}
          startupProbe:
            httpGet: {path: /startup, port: api, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /live, port: api, scheme: HTTPS}
          readinessProbe:
            httpGet: {path: /ready, port: api, scheme: HTTPS}
            periodSeconds: 2
          lifecycle:
            # Until the Service has stopped sending it new connections.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/assent/config}
            - {name: secret, mountPath: /etc/assent/secret}
            - {name: tls, mountPath: /etc/assent/tls}
            - {name: data, mountPath: /var/lib/assent}
      volumes:
        - {name: config, configMap: {name: assent}}
        - {name: secret, secret: {secretName: assent}}
        - {name: tls, secret: {secretName: assent-tls}}
        - {name: data, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: assent
spec:
  selector: {app: assent}
  ports:
    - {name: api, port: 7410, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: assent
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: assent}
