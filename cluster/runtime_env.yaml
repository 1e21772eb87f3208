# Sends this folder's configs and reward code with a job, to nodes that have raydialog installed:
#   ray job submit --runtime-env cluster/runtime_env.yaml -- python -m raydialog.tune ...
working_dir: .
excludes: [/runs, /.git, /.venv]
env_vars:
  RAYDIALOG_DATA: /data  # On the head. Workers need no copy.
