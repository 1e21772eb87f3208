# kubectl apply -f cluster/rayjob.yaml, after filling in each YOUR-... See docs/clusters.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydialog
spec:
  entrypoint: python -m raydialog.tune frames --out s3://YOUR-BUCKET/frames
  backoffLimit: 3  # If the head is lost, a new cluster resumes the sweep from its --out.
  shutdownAfterJobFinishes: true
  submitterPodTemplate:  # KubeRay's own has no pull secret.
    spec:
      restartPolicy: Never
      # For a private registry that the nodes can't read: kubectl create secret docker-registry ...
      imagePullSecrets: &registry [{name: raydialog-registry}]
      containers:
        - name: ray-job-submitter
          image: &image YOUR-REGISTRY/raydialog:0.3.0  # Built from cluster/Dockerfile.
          resources:
            limits: {cpu: 1, memory: 1Gi}
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      serviceType: ClusterIP
      enableIngress: false
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          restartPolicy: Never
          imagePullSecrets: *registry
          containers:
            - name: ray
              image: *image
              # The bucket's keys, and HF_TOKEN or an endpoint's API key if you need them:
              #   kubectl create secret generic raydialog-keys --from-env-file=keys.env
              envFrom: &keys
                - secretRef: {name: raydialog-keys}
              resources:
                limits: {cpu: 2, memory: 8Gi}
              volumeMounts:  # Only the driver reads the corpus.
                - {name: data, mountPath: /data, readOnly: true}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: YOUR-CLAIM-THAT-HOLDS-THE-CORPUS}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 32
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            imagePullSecrets: *registry
            containers:
              - name: ray
                image: *image
                envFrom: *keys
                resources:
                  limits: {cpu: 2, memory: 8Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 0  # Push the GPU image, raise this, and give the sweep train.device=cuda.
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            imagePullSecrets: *registry
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: YOUR-REGISTRY/raydialog:0.3.0-gpu
                envFrom: *keys
                resources:
                  limits: {cpu: 4, memory: 24Gi, nvidia.com/gpu: 1}
