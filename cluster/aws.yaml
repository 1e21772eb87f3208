# ray up cluster/aws.yaml, after making aws-roles.yaml's roles and filling in each YOUR-...
# See docs/clusters.md.
cluster_name: raydialog
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
auth_mode: token

max_workers: 32
upscaling_speed: 4.0
idle_timeout_minutes: 2

docker:
  image: YOUR-ACCOUNT-ID.dkr.ecr.us-west-2.amazonaws.com/raydialog:0.3.0  # Built from cluster/Dockerfile.
  container_name: raydialog
  run_options: ["--ulimit nofile=65536:65536"]

# The folder must exist. Its keys.env, if any, has lines such as HF_TOKEN=...
file_mounts:
  /keys: ~/.raydialog-keys

initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2 |
    docker login --username AWS --password-stdin YOUR-ACCOUNT-ID.dkr.ecr.us-west-2.amazonaws.com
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
      InstanceType: m7a.xlarge
      IamInstanceProfile: {Name: raydialog-head}
      # AWS's newest Ubuntu 24.04 with Docker, NVIDIA's driver and its container toolkit.
      ImageId: &machine resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3}
  cpu:
    min_workers: 0
    max_workers: 32
    resources: {CPU: 8}
    node_config:
      InstanceType: m7a.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: raydialog-worker}
      ImageId: *machine
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 0  # Push the GPU image, raise this, and give the sweep train.device=cuda.
    resources: {CPU: 8, GPU: 1}
    docker:
      worker_image: YOUR-ACCOUNT-ID.dkr.ecr.us-west-2.amazonaws.com/raydialog:0.3.0-gpu
      worker_run_options: [--gpus=all]
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: raydialog-worker}
      ImageId: *machine
      BlockDeviceMappings: *disk
