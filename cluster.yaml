# A Ray cluster on AWS for neurofold. Run `ray up cluster.yaml` from this directory.
# docs/cluster.md has the whole path. There is ONE value to fill in, marked FILL IN.

cluster_name: neurofold
auth_mode: token
max_workers: 4  # the cap on spot machines, and so on cost
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1  # the region in which you deployed cluster/access.yaml
  cache_stopped_nodes: false  # terminate, so that no disk with tables on it stays behind

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 2}  # of 4: the others feed the workers and store their results
    node_config:
      # FILL IN: the SecurityGroupId that cluster/access.yaml puts out, such as sg-0123abcd.
      # Do not remove the key: Ray would then open SSH to the whole world.
      SecurityGroupIds: &security_groups [FILL-IN-THE-SECURITY-GROUP-ID]
      IamInstanceProfile: {Name: neurofold-head}  # also from cluster/access.yaml
      InstanceType: m6i.xlarge
      ImageId: &ubuntu resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      MetadataOptions: &metadata {HttpTokens: required}
      BlockDeviceMappings: &disks
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 60, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  worker:
    min_workers: 0
    resources: {}  # all 16 cores
    node_config:
      SecurityGroupIds: *security_groups
      InstanceType: c6i.4xlarge  # the head's processor, so that both round alike
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *ubuntu
      MetadataOptions: *metadata
      BlockDeviceMappings: *disks

# These go to every node, so they name the code alone. Tables go to the head by `ray rsync-up`.
file_mounts:
  ~/neurofold/pyproject.toml: pyproject.toml
  ~/neurofold/.python-version: .python-version
  ~/neurofold/README.md: README.md
  ~/neurofold/embeddings: embeddings
  ~/neurofold/search: search
  ~/neurofold/trials: trials
  ~/neurofold/cluster: cluster
  ~/neurofold/scripts: scripts
rsync_exclude: [__pycache__]
# The head records the versions of Python and of every package, and workers install exactly those.
cluster_synced_files: [~/neurofold/python-version.txt, ~/neurofold/versions.txt]

initialization_commands:
  - cloud-init status --wait || true
  - sudo apt-get -q update
  - sudo apt-get -q -y -o DPkg::Lock::Timeout=300 install python3-venv tmux
setup_commands: []  # left out, Ray would install a nightly build of itself
head_setup_commands:
  - bash ~/neurofold/cluster/install head
worker_setup_commands:
  - bash ~/neurofold/cluster/install worker

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    RAY_USAGE_STATS_REPORT_URL=file:///dev/null
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
