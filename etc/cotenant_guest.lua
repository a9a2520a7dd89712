-- The part of cotenant's submit filter that turns --gpu-guest into the GRES that counts guests.

local Request, gpus, policy = ...
local refuse, given, blank = Request.refuse, Request.given, Request.blank

local FOR_SHARES = { "share", "mode", "limit", "grow", "interposer", "alone" }

local guest = {}

local function slots_in(request, site)
	local slots, name = {}, site and site.guests and site.guests.gres
	for _, entries in pairs(request.entries) do
		for _, entry in ipairs(entries) do
			slots[#slots + 1] = (entry.name == "guest" or entry.name == name) and entry or nil
		end
	end
	return slots
end

-- Every form of --exclusive keeps some other jobs off the node. Only --oversubscribe, which is 1, does not.
local function is_exclusive(job)
	return (given(job.shared, slurm.NO_VAL16) or job.shared == 0) and job.shared ~= 1
end

local function check_form(request, site)
	local job, options = request.job, request.options
	for _, key in ipairs(FOR_SHARES) do
		if options[key] then
			refuse("--gpu-%s is not for a guest, which gets only what others leave idle. Leave it or --gpu-guest out.", key)
		end
	end
	if request:asks_for_gpus() or request.shares[1] or slots_in(request, site)[1] then
		refuse("a guest holds no GPU and no share. Leave out --gres and --gpus, or else --gpu-guest.")
	elseif request:asks_for_several_nodes() or (job.het_job_offset or slurm.NO_VAL) ~= slurm.NO_VAL then
		refuse("a guest uses one GPU on one node, and cannot be part of a heterogeneous job. Use --nodes=1, or an array of guests.")
	elseif job.requeue == 0 and not blank(job.script) then
		refuse("a guest goes back to the queue when its GPU's owner needs the room, which --no-requeue forbids. Leave one of them out.")
	elseif is_exclusive(job) then
		refuse("a guest shares its node with the GPUs' owners, whom any form of --exclusive would keep out. Leave it out.")
	elseif request:obstacle() then
		refuse("this job cannot be a guest, since %s. %s", request:obstacle())
	end
end

local function read_mib(text)
	local amount = not text:find("%%") and select(2, pcall(Request.read_amount, text))
	return amount and amount.mib and amount.mib >= 1 and math.ceil(amount.mib)
		or refuse("--gpu-guest=%s cannot be read. Give the GPU memory that the job needs, with its unit, as in 10G.", Request.quote(text))
end

local function kinds_for(mib, place, site)
	if not policy.says("guests", place, site) then
		refuse("this partition, QOS or account takes no guests. Use --gpu-share, or ask your admin where guests may run.")
	end
	local kinds = gpus.in_reach(place, site, "guest")
	local obstacle, cure = policy.obstacle(place)
	if obstacle then
		refuse("this job cannot be a guest, since %s. %s", obstacle, cure)
	elseif not kinds[1] then
		refuse("no GPU that this job can get is offered to guests. Ask your admin to run `cotenant doctor`.")
	elseif mib > gpus.most_mib(kinds) then
		refuse("--gpu-guest asks for more memory than any GPU that this job can get: the most is %dM.", gpus.most_mib(kinds))
	end
	return kinds
end

-- A guest keeps to the cores and host memory that are set aside for it, so that it never keeps an owner in the queue.
local function fit_host(request, kinds, room, site)
	local job, threads, most_threads = request.job, math.huge, 1
	for _, kind in ipairs(kinds) do
		local used = math.min(kind.threads, given(job.threads_per_core, slurm.NO_VAL16) or math.huge)
		threads, most_threads = math.min(threads, used), math.max(most_threads, used)
	end
	local tasks = given(job.num_tasks, slurm.NO_VAL) or given(job.ntasks_per_node, slurm.NO_VAL16) or 1
	local per_task, most = given(job.cpus_per_task, slurm.NO_VAL16), room.cores * threads
	local cpus = math.max(tasks * (per_task or 1), given(job.pn_min_cpus, slurm.NO_VAL16) or 1)
	if cpus > most then
		refuse("a guest may have %d CPU%s here, and this job asks for %d. Ask for fewer, or use --gpu-share.", most, most == 1 and "" or "s", cpus)
	elseif not per_task and tasks == 1 and not job.min_mem_per_cpu then
		job.cpus_per_task, job.pn_min_cpus, job.min_cpus = most, most, most
	end
	local allocated = math.ceil(cpus / most_threads) * most_threads -- Slurm gives whole cores, and memory for each of their CPUs.
	local mib = job.min_mem_per_cpu and job.min_mem_per_cpu * allocated or job.min_mem_per_node
	if site.memory_is_consumable and mib and (mib == 0 or mib > room.mib) then
		refuse("a guest may have %dM of host memory here. Ask for that or less with --mem, or use --gpu-share.", room.mib)
	elseif site.memory_is_consumable and not mib then
		job.min_mem_per_node = math.min(room.mib, (given(site.max_mem_per_cpu) or math.huge) * most)
	end
end

-- Refuses --gpu-alone where the site does not allow it. Otherwise the option is the node's business.
local function check_alone(request, partitions, site)
	local place = request.options.alone and site and policy.place(request.job, partitions, site)
	if place and policy.says("guests", place, site) and not policy.says("guests_opt_out", place, site) then
		refuse("--gpu-alone is not allowed in this partition, QOS or account, whose GPUs take guests. Leave it out, or ask your admin.")
	end
end

-- Makes a guest of a job that asks for it. Returns what has to be told of it once it is accepted, or nil for any other job.
function guest.apply(request, partitions, site, mark)
	local job, asked = request.job, request.options.guest
	check_alone(request, partitions, site)
	if not asked then
		return slots_in(request, site)[1] and refuse("a guest must say how much GPU memory it needs. Use --gpu-guest=10G in place of its --gres.")
	end
	check_form(request, site)
	local mib = read_mib(asked)
	if not site or not site.guests then
		refuse("this cluster takes no guests. Use --gpu-share, or ask your admin about the policy `guests`.")
	end
	local place = policy.place(job, partitions, site)
	place.is_settled = true
	fit_host(request, kinds_for(mib, place, site), site.guests, site)
	request:write({ name = site.guests.gres, field = "tres_per_node" }, site)
	job.min_nodes, job.max_nodes = 1, 1
	if not blank(job.script) then
		job.requeue = 1 -- whatever the site's JobRequeue
	end
	return { accepted = function()
		mark(job, "options", ("guest=%dm"):format(mib))
		if blank(job.script) then
			slurm.log_user("cotenant: this guest ends when its GPU's owner needs the room. One from sbatch would go back to the queue.")
		end
	end }
end

-- Keeps `scontrol update` from making a guest of a job, or from giving one more than its room.
function guest.check_change(change, record, site)
	local function is_guest(job) return job.tres_per_node and slots_in(Request.read({ tres_per_node = job.tres_per_node }), site)[1] end
	local asks = slots_in(Request.read(change), site)[1]
	local grows = change.tres_per_node or change.tres_per_job or change.tres_per_task or change.requeue == 0 or is_exclusive(change)
		or given(change.min_cpus, slurm.NO_VAL) or given(change.cpus_per_task, slurm.NO_VAL16) or given(change.pn_min_cpus, slurm.NO_VAL16)
		or given(change.num_tasks, slurm.NO_VAL) or given(change.min_nodes, slurm.NO_VAL) or change.min_mem_per_node or change.min_mem_per_cpu
	if asks or grows and is_guest(record) then
		refuse("a guest's request cannot be changed, and no other job can become one. Submit it again.")
	end
end

return guest
