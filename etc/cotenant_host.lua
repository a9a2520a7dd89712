-- The part of cotenant's submit filter that gives a share its part of a whole GPU's cores and host memory.

local Request, work = ...
local given = Request.given

local TOLERANCE = 1e-9
local NO_LIMIT = math.huge

local host = {}

-- Returns DefCpuPerGPU or DefMemPerGPU, by the key "cpus" or "mib": the least among the job's partitions.
local function site_default(key, place, site)
	local least
	for _, name in ipairs(place.partitions) do
		local value = ((site.partition_per_gpu or {})[name] or {})[key] or (site.per_gpu or {})[key]
		least = value and math.min(value, least or value) or least
	end
	return least
end

-- Returns the most CPUs and memory on each node that the job's QOS, association and partitions allow.
local function allowed(place, site, nodes)
	local cpus, mib = NO_LIMIT, given(site.max_mem_per_node) or NO_LIMIT
	for _, limit in ipairs(place.limits) do
		cpus = math.min(cpus, limit.node_cpus or NO_LIMIT, (limit.cpus or NO_LIMIT) / nodes)
		mib = math.min(mib, limit.node_mib or NO_LIMIT, (limit.mib or NO_LIMIT) / nodes)
	end
	for _, partition in ipairs(place.records) do
		mib = math.min(mib, given(partition.max_mem_per_node) or NO_LIMIT)
	end
	return cpus, mib
end

local function partition_cpus(place)
	local cpus = NO_LIMIT
	for _, partition in ipairs(place.records) do
		cpus = math.min(cpus, given(partition.max_cpus_per_node) or NO_LIMIT)
	end
	return cpus
end

-- Returns the CPUs and memory of a share on one kind. The job's own --threads-per-core says what a CPU is,
-- while limits count every thread of its cores.
local function part_on(kind, share, count, whole, most_cpus)
	local job, part = share.request.job, math.min(count / kind[share.entry.name], 1)
	local used = math.min(kind.threads, given(job.threads_per_core, slurm.NO_VAL16) or kind.threads)
	local usable = math.min(kind.cores, partition_cpus(share.place) / kind.threads)
	local cores = math.floor((whole.cpus and whole.cpus / used or usable / kind.node_gpus) * part + TOLERANCE)
	local cpus, mib = share.past:host(kind, math.max(cores, 1) * kind.threads, (whole.mib or kind.memory_mib / kind.node_gpus) * part)
	cores = math.floor(math.min(cpus / kind.threads, usable, most_cpus / kind.threads))
	return math.max(cores, 1) * used, math.min(mib, kind.memory_mib), kind.threads / used
end

local function tasks_of(request)
	local job, nodes = request.job, request:nodes()
	local per_node = given(job.ntasks_per_node, slurm.NO_VAL16)
	local tasks = given(job.num_tasks, slurm.NO_VAL) or nodes * (per_node or 1)
	return tasks, per_node or math.ceil(tasks / nodes), per_node
end

-- Returns the CPUs that the job has asked for on a node, and whether it chose that number itself.
local function own_cpus(request)
	local per_task, least = given(request.job.cpus_per_task, slurm.NO_VAL16), given(request.job.pn_min_cpus, slurm.NO_VAL16) or 1
	local _, on_node, fixed = tasks_of(request)
	-- sbatch raises the least to the tasks on a node, which is no choice of CPUs.
	return math.max((per_task or 1) * on_node, least), per_task or least > (fixed or 1)
end

local function set_cpus(request, cpus)
	local job, tasks, on_node, fixed = request.job, tasks_of(request)
	local per_task = math.floor(cpus / on_node)
	if per_task > 1 then
		job.cpus_per_task, job.pn_min_cpus, job.min_cpus = per_task, per_task * (fixed or 1), per_task * tasks
	end
end

local function least_per_cpu(field, place, site)
	local least
	for _, partition in ipairs(place.records) do
		local value = given(partition[field]) or given(site[field])
		least = value and math.min(value, least or value) or least
	end
	return least or given(site[field])
end

-- Slurm's own default for each CPU stays where it gives more to a job that chose its CPUs, or where a whole GPU's memory comes from it.
local function add_memory(share, site, whole, mib, cpus)
	local job, per_cpu = share.request.job, least_per_cpu("def_mem_per_cpu", share.place, site)
	if per_cpu and not whole.mib and not share.past.sized and (whole.cpus or per_cpu * cpus > mib and share.has_own_cpus) then
		return
	end
	local most_per_cpu = least_per_cpu("max_mem_per_cpu", share.place, site)
	mib = math.min(mib, (most_per_cpu or NO_LIMIT) * cpus)
	local _, tasks = tasks_of(share.request)
	if share.imposed and per_cpu and not whole.mib and tasks > 1 then
		-- The script's steps may run side by side, and each would take all of a memory that is for the node.
		local threads = share.kinds[1].threads
		local used = math.min(threads, given(job.threads_per_core, slurm.NO_VAL16) or threads)
		job.min_mem_per_cpu = math.max(math.floor(mib / (math.ceil(own_cpus(share.request) / used) * threads)), 1)
	else
		job.min_mem_per_node = math.max(math.floor(mib), 1)
	end
end

-- Applies --cpus-per-gpu and --mem-per-gpu, which count once.
function host.count_once(request, per_gpu)
	if per_gpu.cpus then
		local _, on_node = tasks_of(request)
		set_cpus(request, math.ceil(per_gpu.cpus / on_node) * on_node) -- beside --gpus, Slurm holds only to a count for each task
	end
	if per_gpu.mib then
		request.job.min_mem_per_node = per_gpu.mib
	end
end

-- Returns the CPUs and memory that go with a count, and a whole GPU's defaults; or nil where GPUs are only observed.
-- The smallest kind's part is used, so that the job fits wherever its share does.
local function amounts_for(share, site, count)
	local request, job = share.request, share.request.job
	local whole = { cpus = site_default("cpus", share.place, site), mib = site_default("mib", share.place, site) }
	local most_cpus, most_mib = allowed(share.place, site, request:nodes())
	local cpus, mib, threads_each = NO_LIMIT, most_mib, 1
	for _, kind in ipairs(share.kinds) do
		if kind.mode == "observed" then
			return nil
		end
		local own, own_mib, each = part_on(kind, share, count, whole, most_cpus)
		cpus, mib, threads_each = math.min(cpus, own), math.min(mib, own_mib), math.max(threads_each, each)
	end
	local per_cpu = given(job.min_mem_per_cpu)
	if per_cpu and per_cpu > (least_per_cpu("max_mem_per_cpu", share.place, site) or NO_LIMIT) then
		cpus = 1 -- Slurm multiplies the job's CPUs until they bring that much
	elseif per_cpu then -- each CPU that we add brings this much
		cpus = math.min(cpus, math.floor((whole.cpus and most_mib or mib) / per_cpu / threads_each))
	end
	return cpus, mib, whole
end

-- Adds what the job has not asked for itself.
function host.add(share, site, per_gpu)
	local request, job = share.request, share.request.job
	local cpus, mib, whole = amounts_for(share, site, share.entry.count)
	if not cpus then
		return
	end
	local asked, chosen = own_cpus(request)
	share.has_own_cpus = chosen or per_gpu.cpus or asked > cpus
	if not share.has_own_cpus then
		set_cpus(request, cpus)
	end
	share.past.cpus = share.has_own_cpus and asked or cpus
	if site.memory_is_consumable and not job.min_mem_per_node and not job.min_mem_per_cpu then
		add_memory(share, site, whole, mib, share.past.cpus)
		share.has_our_memory = job.min_mem_per_node ~= nil
	end
end

-- Notes how far what host.add gave may grow with the share.
function host.note_whole(share, site)
	local job, facts = share.request.job, share.facts
	local cpus, mib = amounts_for(share, site, facts.of)
	if cpus and not work.has_choosy_steps(job) then
		facts.cpus = not share.has_own_cpus and tasks_of(share.request) == 1 and cpus or nil
		facts.mib = share.has_our_memory and math.floor(math.min(mib, (least_per_cpu("max_mem_per_cpu", share.place, site) or NO_LIMIT) * cpus)) or nil
	end
end

-- Returns the host memory that Slurm would give the job with a whole GPU; or nil if it gives a share the same by itself.
local function whole_memory(share, site, scaled_cpus)
	local job, place = share.request.job, share.place
	if not site.memory_is_consumable or job.min_mem_per_node or job.min_mem_per_cpu then
		return nil
	end
	local per_cpu, mib = least_per_cpu("def_mem_per_cpu", place, site), site_default("mib", place, site)
	if mib or per_cpu then
		return mib or scaled_cpus and scaled_cpus * per_cpu
	end
	mib = least_per_cpu("def_mem_per_node", place, site) or select(2, allowed(place, site, 1))
	for _, kind in ipairs(share.kinds) do
		mib = math.min(mib, kind.memory_mib)
	end
	return math.floor(mib)
end

-- Under one_gpu: auto a job keeps the CPUs and memory that it was measured with. Only what came with the
-- GPU shrinks with it, and never below what the job has used.
function host.add_from_history(share, site, per_gpu)
	local request, job, facts, row = share.request, share.request.job, share.facts, share.past.row
	local tasks, on_node = tasks_of(request)
	local shrinks = tasks == 1 and not work.has_choosy_steps(job)
	local function part(whole, used)
		return math.min(math.max(math.floor(whole * share.entry.count / facts.of), used or whole, 1), whole)
	end
	local cpus = not per_gpu.cpus and not select(2, own_cpus(request)) and site_default("cpus", share.place, site)
	if cpus then
		facts.cpus = shrinks and not job.min_mem_per_cpu and cpus or nil
		set_cpus(request, facts.cpus and part(cpus, tonumber(row.cpus) or tonumber(row.used_cpus)) or math.ceil(cpus / on_node) * on_node)
	end
	local mib = whole_memory(share, site, facts.cpus)
	if mib then
		facts.mib = shrinks and mib or nil
		job.min_mem_per_node = shrinks and part(mib, tonumber(row.host_mib)) or mib
	end
end

return host
