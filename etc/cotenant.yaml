# cotenant's settings. Every value shown is the default, so an empty file works.
#
# Programs look for this file in $COTENANT_CONFIG, then beside $SLURM_CONF, then in /etc/cotenant.
# Check it with `cotenantd --check`. SIGHUP reloads it for the jobs that start from then on; if it
# has a mistake, the old settings stay. Keys marked (restart) need a restart of the agent, which
# leaves running jobs alone. Sizes take a unit (512M, 2G); times do too (500ms, 15s, 2h, 30d).

# How a share is enforced when the job does not say: auto, mps, timeslice or mig.
# A GPU in MIG mode always gives MIG instances; cotenant never switches that mode.
mode: auto

# Record jobs, and change nothing about them. The first step of a roll-out.
observe_only: false

# What a share job does when the agent has not answered for agent_wait: fail, or run with no limits.
# Either way the job is told. Other jobs never wait for the agent.
on_agent_down: fail
agent_wait: 15s

# Drain the node when one of its GPUs falls off the bus, or when a share is refused because the driver
# would not open its GPU. Nothing else in cotenant ever drains a node.
drain_on_lost_gpu: true

# Print three lines after each share job's output: what it held, what it used, what to ask for next.
job_summary: false

memory:
  # Set aside from each share for a process's CUDA context, so that every job can fill its limit
  # at once. A job's second and later processes are charged this much each.
  # The default is 512M, or 768M on an H100 or later GPU.
  # context_reserve: 512M
  # What happens to a job that goes around its limit and stays past it for watchdog_grace:
  # kill (its largest GPU process) or warn.
  watchdog: kill
  watchdog_grace: 2s
  # How often --gpu-grow or auto may restart a job, and how long a job is watched before its growth is judged.
  max_growths: 3
  growth_warm_up: 2m

mps:
  control: nvidia-cuda-mps-control
  # One root server for all users of a GPU, where the driver has that. Their kernels then overlap,
  # but they share faults and logs. Otherwise each user gets a server, and servers take turns.
  multi_user: false
  # `mode: auto` picks MPS only if accept_shared_faults is set, with multi_user or one_user_per_node.
  # Under MPS, one job's fatal GPU error ends the GPU work of every job on its server.
  accept_shared_faults: false
  one_user_per_node: false

timeslice:
  # The longest turn that a job's bursts can earn it. 0 is the built-in value. (restart)
  max_quota: 0
  # The time that a GPU loses when it turns to another process. It is left out of jobs' busy figures;
  # guarantees do not depend on it. `cotenant selftest --only timeslice.switch` measures it. (restart)
  switch_cost: 100us

mig:
  # A batch job with no room waits where it is. It is moved once another GPU has had room for this long.
  batch_wait: 5s
  # How long a job of srun or salloc waits for room before its step fails.
  srun_wait: 30s
  # Has no effect: room is kept for a job from the start of its wait.
  patience: 5m
  # Keep an ended job's instance this long for the next job. (restart)
  keep_idle: 0
  # Let a two-slice job take the double-memory 1g profile when nothing else is free. It has half
  # the compute, and the job is told. (restart)
  last_resort: false
  # Hide other instances' processes and memory from jobs. PyTorch then turns an out-of-memory error
  # into an internal assert, and some programs do not start. (restart)
  deny_monitor: false

# The preloaded library that caps a job's total GPU memory, meters its kernels and keeps its turns.
interposer:
  enabled: true
  library: ""            # empty for the one beside cotenantd
  off_partitions: []
  job_may_disable: false # with --gpu-interposer=off
  mig: true              # also in MIG jobs: before Hopper, nothing else can tell how busy they are
  whole_gpus: false      # also in whole-GPU jobs, only to meter them

# Settings for single GPUs, matched by UUID, device file or Slurm's Type. Later entries win.
gpus: []
#  - match: nvidia3
#    mode: mps
#    observe_only: false
#    context_reserve: 768M

# Who shares: see docs/policies.md. An entry matches by partition, qos or account, and later entries win.
# After a change, run `cotenant filter-table` on slurmctld's host and reload the agents.
# The first one_gpu also needs `cotenant init`, which adds policies=on to plugstack.conf.
policies: []
#  - partition: class  # a name or a list; with qos or account beside it, all must match
#    one_gpu: 25%      # what a request for one GPU gets: whole, a percentage, or GPU memory such as 20G;
#                      # or auto, by the job's history, or dry_run to see what that would do (docs/sizing.md)
#    first_run: 25%    # what --gpu-share=auto gives a job with no history
#    extend_time: 4    # the most by which a time limit is multiplied for time lost to neighbours, or off
#    max_share: 50%    # the largest share that a job may ask for
#    mode: timeslice   # for jobs that name none
#    limit: 25%        # a ceiling on compute that jobs can only lower
#    idle_warn: 30m    # warn the owner of a job that has not used its GPU for this long; never exempts
#    idle_cancel: 2h   # and cancel the job after this long
#    guests: true      # its jobs may be guests (--gpu-guest), and their GPUs take guests
#    guests_opt_out: true # its jobs may keep guests off their GPUs (--gpu-alone)

# How idle_warn and idle_cancel are carried out. See docs/idle.md.
idle:
  dry_run: false  # log and record what would be done, and do nothing
  command: ""     # a program that is run for each warning and cancel, as to send mail
  exempt_users: []
  exempt_reservations: []

# See docs/guests.md.
guests:
  # The most that one guest may have of the host. Shares leave this much free for each GPU.
  cores: 1
  host_memory: 8G
  # From a guest's warning to its end. An owner that needs its memory waits about this long.
  grace: 3s
  # A guest that may run for under 5% of the time goes back to the queue after this long.
  starved_after: 10m

sample_interval: 1s
log_level: info          # debug, info, warning or error

# Describe the node's GPUs in its Extra field in Slurm, for `cotenant filter-table`, `avail` and other nodes.
# Keys that a site keeps there as JSON stay; other text is never replaced.
publish: true

# Running jobs' figures, which login nodes read from each job's AdminComment. See docs/accounting.md.
live:
  # The time between a job's updates, once it is that old. A young job's come sooner.
  interval: 5m
  # The most that this node sends for all its jobs together, after a burst of 20. 0 turns them off.
  updates_per_minute: 2
  # The most that all the nodes send together. Each node with GPUs keeps to an equal part.
  cluster_updates_per_minute: 600

# Places. %n stands for the node's name. (restart)
run_dir: /run/cotenant       # if you change it, give the plugin the same: run_dir=... in plugstack.conf
state_dir: /var/lib/cotenant # on a local disk
slurm_bin_dir: ""            # where scontrol is, if not on PATH
driver_root: /               # holds the driver's dev/ and proc/

cpu:
  # Bind a share job to its proportional cores within what Slurm gave it, nearest its GPU first.
  bind: true
  # Let a share job that is short of CPU run on cores that other share jobs leave idle. The owner
  # has them back as it wakes. It needs cgroup v1 and ConstrainCores=yes: see docs/cpu.md.
  lend: false
  # With lend: also lend the cores that Slurm has given to no job, until it does.
  lend_unallocated: false

# How the summaries of ended jobs reach Slurm's accounting. See docs/accounting.md.
accounting:
  # direct: this node runs sacct and sacctmgr. pull: another host fetches them with `cotenantd outbox`,
  # for nodes that cannot reach slurmdbd. none: they stay on this node, as they do with no slurmdbd.
  delivery: direct
  # AdminComment, SystemComment or Comment. Choose SystemComment if jobstats or your own scripts use
  # AdminComment. Login nodes need the same value.
  field: AdminComment
  # When a summary that could not be delivered leaves the outbox.
  give_up_after: 30d

# How long this node's database keeps things.
retention:
  samples: 1h   # then they are rolled up into five-minute rows
  rollups: 7d
  runs: 400d
  max_size: 1G  # past this, the oldest data goes early

# Prometheus. See docs/metrics.md.
metrics:
  # An address such as ":9489" or 127.0.0.1:9489. Empty means that no port is opened.
  listen: ""
  # How long a job's GPU must be idle before the metrics count it.
  idle_after: 15m
  # Also serve each running job's figures, with its id, name, user and account. Whoever reaches the
  # port can read them, whatever Slurm's PrivateData says.
  name_jobs: false

# The co-scheduler, `cotenantd coschedule`, which runs beside slurmctld. (restart it)
pack:
  # Where it prepares the submit filter's files. If you change it, give the filter the same as the
  # third argument of around().
  dir: /var/lib/cotenant-pack
  history: 30d     # of runs to learn from
  refresh: 30s     # how often it reads accounting, and samples the demand for GPUs
  speed_model: ""  # a file of the site's own fitted values; empty for those that ship.
  refine: true     # those values further, from the runs under MPS in the history
  # Steer new batch jobs to the node where they fit best. Without it, jobs are only sized.
  steer: true
  hold: 3s         # the longest that a new job waits for that
  steer_for: 10s   # after which a job that Slurm has not looked at may go anywhere again
  max_calls: 20    # to slurmctld, each second
