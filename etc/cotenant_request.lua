-- The part of cotenant's submit filter that reads, checks and rewrites what a job asks for.

local OPTION_PREFIX = "_SLURM_SPANK_OPTION_cotenant_gpu_"
local MODES = { auto = true, mps = true, mig = true, timeslice = true }
local SWITCHES = { on = true, off = true, yes = true, no = true, ["true"] = true, ["false"] = true, ["1"] = true, ["0"] = true }
local MIB_PER_UNIT = { k = 1 / 1024, m = 1, g = 1024, t = 1024 * 1024 }
local COUNT_PER_UNIT = { [""] = 1, k = 1024, m = 1024 * 1024, g = 1024 * 1024 * 1024 }
local REQUEST_FIELDS = { "tres_per_node", "tres_per_job", "tres_per_task", "tres_per_socket" }
local SET_ASIDE_FIELDS = { "tres_per_node", "tres_per_job", "tres_per_task", "cpus_per_tres", "mem_per_tres" }

local Request = {}
Request.__index = Request

local function refuse(format, ...)
	error({ refusal = format:format(...) }, 0)
end

-- A user's text is cut short, and kept from steering their terminal or forging a log line.
local function quote(text)
	return "'" .. text:sub(1, 40):gsub("%c", "?") .. "'"
end

-- Returns a number that the user or the site has set, or nil.
local function given(value, unset)
	return value and value ~= unset and value > 0 and value or nil
end

local function blank(text)
	return not text or text == ""
end

Request.refuse, Request.given, Request.blank, Request.quote = refuse, given, blank, quote

-- Reading -----------------------------------------------------------------------------------------

-- Returns the --gpu-* options, and whatever else the plugin says: see spank/submit.c.
local function read_variables(job)
	local options, client = {}, {}
	for _, entry in pairs(job.spank_job_env or {}) do -- counted from 0
		local name, value = entry:match("^" .. OPTION_PREFIX .. "(%w+)=(.*)$")
		if name then
			options[name] = value:match("^%s*(.*)"):sub(1, 100):gsub("%s+$", "")
		end
		name, value = entry:match("^COTENANT_CLIENT_([%u_]+)=(.*)$")
		if name then
			client[name:lower()] = value
		end
	end
	return options, client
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
function Request.is_plain(job)
	return not (job.tres_per_node or job.tres_per_job or job.tres_per_task or job.tres_per_socket or job.spank_job_env
		or given(job.ntasks_per_tres, slurm.NO_VAL16))
end

function Request.read(job)
	local self = setmetatable({ job = job, entries = {}, shares = {}, gpus = {} }, Request)
	self.options, self.client = read_variables(job)
	for _, field in ipairs(REQUEST_FIELDS) do
		self.entries[field] = {}
		for text in (job[field] or ""):gmatch("[^,]+") do
			local entry = read_entry(text)
			entry.field = field
			table.insert(self.entries[field], entry)
			if (entry.name == "shard" or entry.name == "mps") and entry.count ~= 0 then
				table.insert(self.shares, entry)
			elseif entry.name == "gpu" and entry.count ~= 0 then
				table.insert(self.gpus, entry)
			end
		end
	end
	return self
end

-- srun sets its request for one GPU aside, so that its step takes whatever the job is given. This puts it back.
function Request:restored(site)
	if self.gpus[1] or self.shares[1] or not next(self.client) then
		return self
	end
	for _, field in ipairs(SET_ASIDE_FIELDS) do
		local text, own = self.client[field], self.job[field]
		if text then
			self.job[field] = (blank(own) and "" or own .. ",") .. text:gsub("gres[:/]", site and site.gres_prefix or "%0")
		end
	end
	return Request.read(self.job)
end

-- Returns the fewest nodes on which the job runs.
function Request:nodes()
	local job = self.job
	local tasks, per_node = given(job.num_tasks, slurm.NO_VAL), given(job.ntasks_per_node, slurm.NO_VAL16)
	return math.max(given(job.min_nodes, slurm.NO_VAL) or 1, tasks and per_node and math.ceil(tasks / per_node) or 1)
end

function Request:asks_for_several_nodes()
	local named = self.job.req_nodes or ""
	return self:nodes() > 1 or named:find(",") or named:find("%[[^%]]*%-")
end

function Request:allows_several_nodes()
	return self:asks_for_several_nodes() or (given(self.job.max_nodes, slurm.NO_VAL) or 1) > 1
end

-- Tells whether the job asks for whole GPUs, if only through --ntasks-per-gpu.
function Request:asks_for_gpus()
	return self.gpus[1] or not self.shares[1] and given(self.job.ntasks_per_tres, slurm.NO_VAL16)
end

-- Returns how many whole GPUs the job gets on its fewest nodes.
function Request:gpu_count()
	local job, nodes = self.job, self:nodes()
	local tasks = given(job.num_tasks, slurm.NO_VAL) or nodes * (given(job.ntasks_per_node, slurm.NO_VAL16) or 1)
	local sockets, per_gpu = given(job.sockets_per_node, slurm.NO_VAL16) or 1, given(job.ntasks_per_tres, slurm.NO_VAL16)
	local times = { tres_per_job = 1, tres_per_node = nodes, tres_per_task = tasks, tres_per_socket = nodes * sockets }
	local totals, most = {}, not self.gpus[1] and per_gpu and math.ceil(tasks / per_gpu) or 0
	for _, entry in ipairs(self.gpus) do
		totals[entry.field] = (totals[entry.field] or 0) + (entry.count or 1) * times[entry.field]
		most = math.max(most, totals[entry.field])
	end
	return most
end

-- Returns {type, in_all} if the job asks for one GPU on each node. in_all means that it has only one node.
function Request:one_gpu()
	local job = self.job
	local tasks, per_gpu = given(job.num_tasks, slurm.NO_VAL), given(job.ntasks_per_tres, slurm.NO_VAL16)
	local one = { in_all = per_gpu and tasks == per_gpu }
	for _, entry in ipairs(self.gpus) do
		local per_task = entry.field == "tres_per_task"
		local several = (entry.count or 1) ~= 1 or entry.field == "tres_per_socket"
			or per_task and tasks ~= 1 and job.ntasks_per_node ~= 1 or entry.type and one.type and entry.type ~= one.type
		if several or entry.unreadable then
			return nil
		end
		one.type, one.in_all = entry.type or one.type, one.in_all or entry.field == "tres_per_job"
	end
	return (self.gpus[1] or one.in_all) and not (one.in_all and self:nodes() > 1) and one or nil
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
function Request.read_amount(text)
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

-- Checking ----------------------------------------------------------------------------------------

local function check_options(options)
	if options.mode and not MODES[options.mode:lower()] then
		refuse("--gpu-mode=%s is not a mode. Use auto, mps, mig or timeslice.", quote(options.mode))
	elseif options.limit and not read_percent("--gpu-limit", options.limit) then
		refuse("--gpu-limit=%s cannot be read. Give a percentage, as in 60%%.", quote(options.limit))
	elseif options.interposer and not SWITCHES[options.interposer:lower()] then
		refuse("--gpu-interposer=%s cannot be read. Use on or off.", quote(options.interposer))
	end
end

-- Returns why the job cannot have a share whatever its size, and the cure; or nil.
function Request:obstacle()
	if self.job.shared == 0 then
		return "--exclusive takes every GPU of a node", "Leave it out, or use --exclusive=user."
	elseif given(self.job.core_spec, slurm.NO_VAL16) or given(self.job.thread_spec, slurm.NO_VAL16) then
		return "--core-spec and --thread-spec take all of a node", "Leave that out."
	elseif (self.job.tres_freq or ""):find("gpu") then
		return "--gpu-freq would change the clock for a GPU's other jobs", "Leave it out."
	end
end

function Request:check_share()
	local entry, options, job = self.shares[1], self.options, self.job
	check_options(options)
	local obstacle, cure = self:obstacle()
	if not entry and not options.share then
		refuse("--gpu-%s is for a job with a GPU share. Add one, as in --gpu-share=25%%, or leave the option out.", (next(options)))
	elseif self.gpus[1] and (entry or not self:one_gpu()) then
		refuse("a job takes a share of a GPU or whole GPUs, not both. Leave out --gres=gpu and --gpus, or the share, " ..
			"which may come from a variable such as SBATCH_GPU_SHARE.")
	elseif self.shares[2] then
		refuse("a job takes one share on each node. Ask for one kind, as in --gres=shard:2.")
	elseif entry and (entry.unreadable or entry.count and entry.count < 1) then
		refuse("%s is not a share. Ask for at least one, as in --gres=%s:1.", quote(entry.text), entry.name)
	elseif entry and entry.count and options.share then
		refuse("--gpu-share and --gres=%s:N both give the share. Leave one out; --gres=%s:TYPE alone chooses a type of GPU.",
			entry.name, entry.name)
	elseif obstacle then
		refuse("a share cannot be had, since %s. %s", obstacle, cure)
	elseif options.grow and job.requeue == 0 then
		refuse("--gpu-grow restarts a job through the queue, which --no-requeue forbids. Leave one of them out.")
	end
end

-- Rewriting ---------------------------------------------------------------------------------------

function Request:write_field(field)
	local texts = {}
	for _, entry in ipairs(self.entries[field]) do
		texts[#texts + 1] = entry.text
	end
	self.job[field] = table.concat(texts, ",")
end

-- Writes an entry that is new, or whose type or count has changed.
function Request:write(entry, site)
	if not entry.text then
		table.insert(self.entries[entry.field], entry)
	end
	entry.text = site.gres_prefix .. entry.name .. (entry.type and ":" .. entry.type or "") .. (":%d"):format(entry.count or 1)
	self:write_field(entry.field)
end

-- Takes out the request for one GPU. What counted per GPU counts once: returns its CPUs and host memory.
function Request:drop_gpu(one)
	local job, per_gpu = self.job, {}
	for _, entry in ipairs(self.gpus) do
		entry.text = nil
		self:write_field(entry.field)
	end
	if one.in_all then
		job.min_nodes, job.max_nodes = 1, 1
	end
	local tasks = given(job.ntasks_per_tres, slurm.NO_VAL16)
	if tasks then
		job.num_tasks, job.ntasks_per_tres = tasks * self:nodes(), slurm.NO_VAL16
	end
	for key, field in pairs({ cpus = "cpus_per_tres", mib = "mem_per_tres" }) do
		if not blank(job[field]) then
			per_gpu[key], job[field] = read_entry(job[field]).count, ""
		end
	end
	if (job.tres_bind or ""):find("gpu") then
		job.tres_bind = ""
	end
	return per_gpu
end

return Request
