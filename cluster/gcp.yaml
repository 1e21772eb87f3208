# ray up cluster/gcp.yaml, after running gcp-roles.sh and filling in each YOUR-...
# See docs/clusters.md.
cluster_name: raydialog
provider:
  type: gcp
  project_id: YOUR-PROJECT
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu
auth_mode: token

max_workers: 32
upscaling_speed: 4.0
idle_timeout_minutes: 2

docker:
  image: us-central1-docker.pkg.dev/YOUR-PROJECT/YOUR-REPOSITORY/raydialog:0.3.0  # Built from cluster/Dockerfile.
  container_name: raydialog
  run_options: ["--ulimit nofile=65536:65536"]

# The folder must exist. Its keys.env, if any, has lines such as HF_TOKEN=...
file_mounts:
  /keys: ~/.raydialog-keys

initialization_commands:
  - >-
    cloud-init status --wait;
    command -v docker ||
    (sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install -y docker.io)
  - sudo usermod -aG docker $USER
  - >-
    gcloud auth print-access-token |
    docker login --username oauth2accesstoken --password-stdin us-central1-docker.pkg.dev
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - >-
    set -a; test -f /keys/keys.env && . /keys/keys.env;
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    set -a; test -f /keys/keys.env && . /keys/keys.env;
    ray start --address=$RAY_HEAD_IP:6379

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It holds the driver, and is never pre-empted.
    node_config:
      machineType: n2d-standard-4
      serviceAccounts:
        - email: raydialog-head@YOUR-PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      disks: &disk
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: "150"
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  cpu:
    min_workers: 0
    max_workers: 32
    resources: {CPU: 8}
    node_config:
      machineType: c3d-standard-8
      scheduling: &spot
        provisioningModel: SPOT
        instanceTerminationAction: DELETE  # Ray would leave a stopped machine's disk, still billed.
        onHostMaintenance: TERMINATE
        automaticRestart: false
      serviceAccounts: &worker
        - email: raydialog-worker@YOUR-PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      disks: *disk
  gpu:
    min_workers: 0
    max_workers: 0  # Push the GPU image, raise this, and give the sweep train.device=cuda.
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_image: us-central1-docker.pkg.dev/YOUR-PROJECT/YOUR-REPOSITORY/raydialog:0.3.0-gpu
      worker_run_options: [--gpus=all]
    node_config:
      machineType: g2-standard-8
      scheduling: *spot
      serviceAccounts: *worker
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: "150"
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            # Ubuntu with NVIDIA's driver, 580 or later, and its container toolkit.
            sourceImage: YOUR-GPU-MACHINE-IMAGE
