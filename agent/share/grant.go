package share

// Grant is what the plugin applies to each task of a job on one node.
type Grant struct {
	Mode Mode `json:"mode"`

	// Refusal, if set, fails each task with this message before any of the user's code runs.
	Refusal string `json:"refusal,omitempty"`
	// Warning is printed before a step starts. It says that a limit is not in force.
	Warning string `json:"warning,omitempty"`

	Env      map[string]string `json:"env,omitempty"`
	Defaults map[string]string `json:"defaults,omitempty"` // like Env, but the user's own value stays
	Preload  string            `json:"preload,omitempty"`  // goes after the user's LD_PRELOAD
	CPUs     []int             `json:"cpus,omitempty"`     // kernel CPU numbers to bind to

	// Device names the job's GPU or MIG instance by UUID. Some frameworks accept only numbers in
	// CUDA_VISIBLE_DEVICES, so if Numbered is set, a task that is denied all of OtherDevices gets "0".
	Device       string   `json:"device,omitempty"`
	Numbered     bool     `json:"numbered,omitempty"`
	OtherDevices []string `json:"other_devices,omitempty"`

	// InstanceFiles lead to the job's MIG instances. On cgroup v2 only the agent can open them to the job.
	InstanceFiles []string `json:"instance_files,omitempty"`
}
