-- cotenant's submit filter. Add this as the last line of your job_submit.lua:
--
--   slurm_job_submit = dofile("/usr/lib/cotenant/cotenant_filter.lua").around(slurm_job_submit)
--
-- It checks a job's request for a GPU share, turns --gpu-share into shards, and adds the share's
-- cores and host memory. It knows the GPUs only from the table that `cotenant filter-table` writes,
-- so it never waits on anything.
--
-- Read it from the end: `around` calls `filter`, which reads and checks the request, and hands it to
-- `size_share` or, for whole GPUs, to `keep_off_mig`. Any of them can `refuse` the job. `past` is what
-- the job's earlier runs say, and comes from cotenant_auto.lua.

local DEFAULT_TABLE = "/etc/cotenant/gpus.lua"
local OPTION_PREFIX = "_SLURM_SPANK_OPTION_cotenant_gpu_"
local MODES = { auto = true, mps = true, mig = true, timeslice = true }
local SWITCHES = { on = true, off = true, yes = true, no = true, ["true"] = true, ["false"] = true, ["1"] = true, ["0"] = true }
local MIB_PER_UNIT = { k = 1 / 1024, m = 1, g = 1024, t = 1024 * 1024 }
local COUNT_PER_UNIT = { [""] = 1, k = 1024, m = 1024 * 1024, g = 1024 * 1024 * 1024 }
local REQUEST_FIELDS = { "tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket" }
local TOLERANCE = 1e-9 -- so that 0.3 x 10 shards is 3

local auto = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "cotenant_auto.lua")

local function refuse(format, ...)
	error({ refusal = format:format(...) }, 0)
end

-- A user's text is cut short, and kept from steering their terminal or forging a log line.
local function quote(text)
	return "'" .. text:sub(1, 40):gsub("%c", "?") .. "'"
end

local function select_where(list, wanted)
	local kept = {}
	for _, item in ipairs(list) do
		if wanted(item) then
			kept[#kept + 1] = item
		end
	end
	return kept
end

local function any(list, wanted)
	return select_where(list, wanted)[1] ~= nil
end

-- Reading the request ----------------------------------------------------------------------------

local function read_options(job)
	local options = {}
	for _, entry in pairs(job.spank_job_env or {}) do -- counted from 0
		local name, value = entry:match("^" .. OPTION_PREFIX .. "(%w+)=(.*)$")
		if name then
			options[name] = value:match("^%s*(.*)"):sub(1, 100):gsub("%s+$", "")
		end
	end
	return options
end

-- Splits "gres:shard:a100:2" (Slurm 22.05) and "gres/shard:a100=2" alike.
local function read_entry(text)
	local entry = { text = text }
	local parts = {}
	for part in text:gsub("^gres[:/]", ""):gmatch("[^:=]+") do
		parts[#parts + 1] = part
	end
	entry.name = parts[1]
	local digits, unit = (parts[3] or parts[2] or ""):lower():match("^(%-?%d+)([kmg]?)$")
	entry.count = digits and tonumber(digits) * COUNT_PER_UNIT[unit]
	entry.type = (parts[3] or not digits) and parts[2] or nil
	entry.unreadable = parts[3] and not digits
	return entry
end

-- Most jobs have no GRES and no plugin's option, and need no reading.
local function is_plain(job)
	return not (job.tres_per_node or job.tres_per_job or job.tres_per_task or job.tres_per_socket or next(job.spank_job_env or {}))
end

local function read_request(job)
	local request = { options = read_options(job), entries = {}, shares = {}, gpus = {} }
	for _, field in ipairs(REQUEST_FIELDS) do
		request.entries[field] = {}
		for text in (job[field] or ""):gmatch("[^,]+") do
			local entry = read_entry(text)
			entry.field = field
			table.insert(request.entries[field], entry)
			if entry.name == "shard" or entry.name == "mps" then
				table.insert(request.shares, entry)
			elseif entry.name == "gpu" and entry.count ~= 0 then
				table.insert(request.gpus, entry)
			end
		end
	end
	return request
end

local function write_entry(job, request, entry, site)
	entry.text = site.gres_prefix .. entry.name .. (entry.type and ":" .. entry.type or "") .. (":%d"):format(entry.count or 1)
	local texts = {}
	for i, each in ipairs(request.entries[entry.field]) do
		texts[i] = each.text
	end
	job[entry.field] = table.concat(texts, ",")
end

local function read_number(text)
	return text and text:find("^%-?%d*%.?%d*$") and tonumber(text)
end

local function read_percent(option, text)
	local percent = read_number(text:match("^(%S-) ?%%$"))
	if percent and (percent <= 0 or percent > 100) then
		refuse("%s=%s must be above 0%% and at most 100%%. For more than one GPU, use --gres=gpu:N.", option, quote(text))
	end
	return percent and percent / 100
end

-- Returns {fraction = ...} or {mib = ...}.
local function read_amount(text)
	local fraction = read_percent("--gpu-share", text)
	if fraction then
		return { fraction = fraction }
	end
	local digits, unit = text:lower():match("^([^%a%s]+) ?([kmgt])i?b?$")
	local number = read_number(digits)
	if not number then
		refuse("--gpu-share=%s cannot be read. Give a percentage, as in 25%%, or GPU memory with its unit, as in 10G.", quote(text))
	elseif number <= 0 then
		refuse("--gpu-share=%s must be above 0. For no GPU, leave the option out.", quote(text))
	end
	return { mib = number * MIB_PER_UNIT[unit] }
end

local function check_options(options)
	if options.mode and not MODES[options.mode:lower()] then
		refuse("--gpu-mode=%s is not a mode. Use auto, mps, mig or timeslice.", quote(options.mode))
	elseif options.limit and not read_percent("--gpu-limit", options.limit) then
		refuse("--gpu-limit=%s cannot be read. Give a percentage, as in 60%%.", quote(options.limit))
	elseif options.interposer and not SWITCHES[options.interposer:lower()] then
		refuse("--gpu-interposer=%s cannot be read. Use on or off.", quote(options.interposer))
	end
end

local function check_share(request)
	local entry, options = request.shares[1], request.options
	if not entry and not options.share then
		refuse("--gpu-%s is for a job with a GPU share. Add one, as in --gpu-share=25%%, or leave the option out.", (next(options)))
	elseif request.gpus[1] then
		refuse("a job takes a share of a GPU or whole GPUs, not both. Leave out --gres=gpu and --gpus, or the share.")
	elseif request.shares[2] then
		refuse("a job takes one share on each node. Ask for one kind, as in --gres=shard:2.")
	elseif entry and (entry.unreadable or entry.count and entry.count < 1) then
		refuse("%s is not a share. Ask for at least one, as in --gres=%s:1.", quote(entry.text), entry.name)
	elseif entry and entry.count and options.share then
		refuse("--gpu-share and --gres=%s:N both give the share. Leave one out; --gres=%s:TYPE alone chooses a type of GPU.",
			entry.name, entry.name)
	end
end

-- Choosing GPUs. A kind is a row of the table: the GPUs of one type on nodes of one shape. --------

local function is_mig(kind) return kind.mig end
local function is_not_mig(kind) return not kind.mig end

-- Returns the most GPU memory that one job can have on any of the kinds.
local function most_mib(kinds)
	local most = 0
	for _, kind in ipairs(kinds) do
		most = math.max(most, kind.mig and kind.mig[#kind.mig].mib or kind.free_mib - kind.overhead_mib)
	end
	return most
end

-- Iterates over the partitions that the job names, or else the default one.
local function partitions_of(job, partitions)
	local names = job.partition
	if not names then
		for name, partition in pairs(partitions) do
			names = partition.flag_default == 1 and name or names
		end
	end
	return (names or ""):gmatch("[^,]+")
end

local function kinds_in_reach(job, partitions, site, gres)
	local offering = select_where(site.kinds, function(kind) return (kind[gres] or 0) > 0 end)
	local reachable = select_where(offering, function(kind)
		for name in partitions_of(job, partitions) do
			if kind.partitions[name] then
				return true
			end
		end
	end)
	-- The site's own function may yet move a job that named no partition to one with GPUs.
	return (reachable[1] or job.partition) and reachable or offering
end

-- Returns the type with the most GPUs, and how many types there are.
local function commonest_type(kinds)
	local gpus, best, types = {}, nil, 0
	for _, kind in ipairs(kinds) do
		types = types + (gpus[kind.type] and 0 or 1)
		gpus[kind.type] = (gpus[kind.type] or 0) + kind.count
		if kind.type ~= "" and (not best or gpus[kind.type] > gpus[best]) then
			best = kind.type
		end
	end
	return best, types
end

local function of_type(kinds, name)
	return select_where(kinds, function(kind) return kind.type:lower() == name:lower() end)
end

-- Slurm cannot be asked for "any of these types", so leaving kinds out means naming one type.
local function narrow(kinds, wanted, entry)
	entry.type = entry.type or commonest_type(wanted)
	return entry.type and of_type(kinds, entry.type) or kinds
end

local function kinds_for_mode(kinds, mode, entry)
	local mig, plain = select_where(kinds, is_mig), select_where(kinds, is_not_mig)
	if mode == "mig" and not mig[1] then
		refuse("--gpu-mode=mig needs a GPU in MIG mode, and this job can get none. Choose another partition or mode.")
	elseif mode ~= "mig" and mode ~= "auto" and not plain[1] then
		refuse("--gpu-mode=%s cannot be used: every GPU that this job can get is in MIG mode. Leave the option out.", mode)
	elseif not mig[1] or not plain[1] then
		return kinds
	elseif mode == "mig" or mode == "auto" and mig[1].mode == "mig" then
		return narrow(kinds, mig, entry)
	elseif mode == "auto" and select(2, commonest_type(plain)) > 1 then
		return kinds -- naming one of several types would cost the job more than a MIG instance does
	end
	return narrow(kinds, plain, entry)
end

-- Returns how many of a kind's shares give the amount. It is more than the GPU has if none do.
local function count_on(kind, gres, amount)
	local per_gpu = kind[gres]
	local count = amount.count or amount.fraction and math.ceil(amount.fraction * per_gpu - TOLERANCE)
	if kind.mig and gres == "shard" then
		for _, size in ipairs(kind.mig) do
			if size.shards >= (count or 0) and size.mib >= (amount.mib or 0) then
				return size.shards
			end
		end
		return math.huge
	end
	local for_memory = math.ceil((math.ceil(amount.mib or 1) + kind.overhead_mib) * per_gpu / kind.free_mib - TOLERANCE)
	return amount.count or math.max(count or 1, for_memory)
end

local function refuse_too_large(kinds, gres, amount)
	if amount.mib then
		refuse("--gpu-share asks for more memory than any GPU that this job can get: the most is %dM. " ..
			"For more, use several whole GPUs with --gres=gpu:N.", most_mib(kinds))
	end
	local most_shares = 0
	for _, kind in ipairs(kinds) do
		most_shares = math.max(most_shares, kind[gres])
	end
	refuse("a share is part of one GPU, and none that this job can get has more than --gres=%s:%d. " ..
		"For more, use whole GPUs with --gres=gpu:N.", gres, most_shares)
end

-- Sets the count that gives the amount on every GPU on which Slurm can place it. Returns those kinds.
local function fit(kinds, entry, amount)
	local gres = entry.name
	local function holds(kind) return count_on(kind, gres, amount) <= kind[gres] end
	local holding = select_where(kinds, holds)
	if not holding[1] then
		refuse_too_large(kinds, gres, amount)
	end
	entry.count = 0
	for _, kind in ipairs(holding) do
		entry.count = math.max(entry.count, count_on(kind, gres, amount))
	end
	local placeable = select_where(kinds, function(kind) return kind[gres] >= entry.count end)
	if #select_where(placeable, holds) == #placeable then
		return placeable
	elseif entry.type or not commonest_type(holding) then
		refuse("some GPUs that this job can get are too small for its share, and no Type= tells them apart. " ..
			"Choose a partition that has only larger ones, or use --gres=%s:N.", gres)
	end
	return fit(narrow(kinds, holding, entry), entry, amount)
end

-- Cores and host memory --------------------------------------------------------------------------

-- Returns a number that the user or the site has set, or nil.
local function given(value, unset)
	return value and value ~= unset and value > 0 and value or nil
end

-- Returns the CPUs that the job has on a node: its own count if it gave one.
local function add_cpus(job, cpus)
	local own_per_task, own_least = given(job.cpus_per_task, slurm.NO_VAL16), given(job.pn_min_cpus, slurm.NO_VAL16) or 1
	if own_per_task or own_least > 1 or job.cpus_per_tres then
		return math.max(own_per_task or 1, own_least)
	end
	local nodes = given(job.min_nodes, slurm.NO_VAL) or 1
	local per_node = given(job.ntasks_per_node, slurm.NO_VAL16)
	local tasks = given(job.num_tasks, slurm.NO_VAL) or nodes * (per_node or 1)
	local per_task = math.floor(cpus / (per_node or math.ceil(tasks / nodes)))
	if per_task > 1 then
		job.cpus_per_task, job.pn_min_cpus, job.min_cpus = per_task, per_task * (per_node or 1), per_task * tasks
	end
	return cpus
end

local function add_memory(job, partitions, site, mib, cpus)
	if not site.memory_is_consumable or job.min_mem_per_node or job.min_mem_per_cpu or job.mem_per_tres then
		return
	end
	local limits = { site }
	for name in partitions_of(job, partitions) do
		limits[#limits + 1] = partitions[name]
	end
	for _, limit in ipairs(limits) do
		mib = math.min(mib, given(limit.max_mem_per_node) or mib, (given(limit.max_mem_per_cpu) or mib) * cpus)
	end
	job.min_mem_per_node = math.max(math.floor(mib), 1)
end

-- The smallest kind's proportion is used, so that the job fits wherever its share does.
local function add_proportional(job, partitions, site, kinds, entry, past)
	local cpus, mib = math.huge, math.huge
	for _, kind in ipairs(kinds) do
		if kind.mode == "observed" then
			return
		end
		local part = entry.count / kind[entry.name] / kind.node_gpus
		local cores = math.max(math.floor(kind.cores * part + TOLERANCE), 1)
		local own_cpus, own_mib = past:host(kind, cores * kind.threads, kind.memory_mib * part)
		cpus, mib = math.min(cpus, own_cpus), math.min(mib, own_mib)
	end
	past.cpus = add_cpus(job, cpus)
	add_memory(job, partitions, site, mib, past.cpus)
end

-- The two kinds of job ---------------------------------------------------------------------------

-- Returns the job's past, or nil if it left the job as it was.
local function size_share(job, partitions, request, site)
	local share = request.options.share
	local entry = request.shares[1] or { name = "shard", field = "tres_per_node" }
	local past = auto.recall(job, request.options, entry)
	local amount = share and not past.sized and read_amount(share) or { count = entry.count or 1 }
	if not site and share then
		refuse("--gpu-share needs the table of this cluster's GPUs. Use --gres=shard:N, or ask your admin to run `cotenant filter-table`.")
	elseif not site or entry.field ~= "tres_per_node" then
		return
	end
	local kinds = kinds_in_reach(job, partitions, site, entry.name)
	kinds = entry.type and of_type(kinds, entry.type) or kinds
	if not kinds[1] and share then
		refuse("no GPU that this job can get is shared. Choose another partition or type: `sinfo -o '%%P %%G'` shows where the shards are.")
	elseif not kinds[1] then
		return -- Slurm refuses it, unless the table is out of date
	end
	kinds = kinds_for_mode(kinds, past:mode(kinds, past:amount(amount, most_mib(kinds)), count_on), entry)
	kinds = fit(kinds, entry, past:amount(amount, most_mib(kinds)))
	if not request.shares[1] then
		table.insert(request.entries[entry.field], entry)
	end
	write_entry(job, request, entry, site)
	add_proportional(job, partitions, site, kinds, entry, past)
	return past
end

-- Gives an untyped request for whole GPUs the type of the plain ones, where they have just one.
local function keep_off_mig(job, partitions, request, site)
	local kinds = kinds_in_reach(job, partitions, site, "count")
	local plain = select_where(kinds, is_not_mig)
	local only, types = commonest_type(plain)
	if #plain == #kinds or types ~= 1 or any(request.gpus, function(entry) return entry.type end) then
		return
	end
	for _, entry in ipairs(request.gpus) do
		if entry.field ~= "tres_per_job" and not any(plain, function(kind) return kind.on_node >= (entry.count or 1) end) then
			return -- it can run only with MIG GPUs among its own
		end
	end
	for _, entry in ipairs(request.gpus) do
		entry.type = only
		write_entry(job, request, entry, site)
	end
end

-- The table --------------------------------------------------------------------------------------

local function parse_table(text)
	local chunk = assert((loadstring or load)(text, "=cotenant's table"))
	local site = chunk()
	assert(type(site) == "table" and site.version == 1, "not a table that this filter knows")
	return site
end

-- Returns a function that gives the table, or nil. It notices a new file within a second, and keeps
-- the last good one.
local function watch_table(path)
	local site, text, checked
	return function()
		local file = checked ~= os.time() and io.open(path)
		checked = os.time()
		if file then
			local latest = file:read("*a")
			file:close()
			if latest ~= text then
				local ok, parsed = pcall(parse_table, latest)
				text, site = latest, ok and parsed or site
				if not ok then
					slurm.log_error("cotenant: %s: %s. Run `cotenant filter-table`.", path, tostring(parsed))
				end
			end
		end
		return site
	end
end

-- The way in -------------------------------------------------------------------------------------

local function filter(job, partitions, current_table)
	if is_plain(job) then
		return
	end
	local request = read_request(job)
	if request.gpus[1] then
		request.options.interposer = nil -- a whole-GPU job may turn its meter off
	end
	if request.shares[1] or next(request.options) then
		check_options(request.options)
		check_share(request)
		return size_share(job, partitions, request, current_table())
	elseif request.gpus[1] and current_table() then
		-- Only advice: a fault here must not stop a job that asks for no share.
		local ok, problem = pcall(keep_off_mig, job, partitions, request, current_table())
		if not ok then
			slurm.log_error("cotenant: %s", tostring(problem))
		end
	end
end

-- Slurm accepts a job whose filter raises an error, so every error must become a refusal.
local function turn_away(problem)
	if type(problem) == "table" and problem.refusal then
		slurm.log_user("cotenant: %s", problem.refusal)
		return slurm.ESLURM_INVALID_GRES or slurm.ERROR -- Slurm 22.05 does not give Lua the first
	end
	slurm.log_error("cotenant: %s", tostring(problem))
	slurm.log_user("cotenant: the submit filter failed on this request. Tell your admin: slurmctld's log has the cause.")
	return slurm.ERROR
end

local cotenant = {}

-- Returns a slurm_job_submit that runs the filter, and then the site's own function if it has one.
function cotenant.around(site_submit, table_path, pack_dir)
	auto.dir = pack_dir or auto.dir
	local current_table = watch_table(table_path or DEFAULT_TABLE)
	return function(job, partitions, uid)
		local ok, result = pcall(filter, job, partitions, current_table)
		if not ok then
			return turn_away(result)
		end
		local verdict = not site_submit and slurm.SUCCESS or site_submit(job, partitions, uid)
		return auto.conclude(job, result, verdict)
	end
end

return cotenant
