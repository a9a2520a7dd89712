-- The part of cotenant's submit filter that uses jobs' history. cotenant_filter.lua loads it from its
-- own folder. It reads only what the co-scheduler has prepared, so it never waits on anything, and
-- with no such files it knows of no history.

local auto = { dir = "/var/lib/cotenant-pack" }

local NO_HISTORY = "a whole GPU, since there is no earlier run to learn from"
local NOT_LEARNING = "a whole GPU, since the co-scheduler, which learns from earlier runs, has not run on this cluster"
local FIRST_RUN = "the site's share for a job with no earlier run. If it runs out of GPU memory, it starts again with more"

local function read(name)
	local file = io.open(auto.dir .. "/" .. name)
	if not file then
		return nil
	end
	local text = file:read("*a")
	file:close()
	return text
end

-- A busy user's file is half a megabyte, so a burst of their submissions reads it only once a second.
local kept = {}
local function read_history(uid)
	local file = io.open(("%s/users/%d"):format(auto.dir, uid))
	if not file then
		return nil
	end
	local stamp = ("%d %s %d"):format(uid, file:seek("end") or "", os.time())
	if stamp ~= kept.stamp then
		file:seek("set")
		kept = { stamp = stamp, text = file:read("*a") }
	end
	file:close()
	return kept.text
end

local function clean(text)
	return (text:sub(1, 64):gsub("[^A-Za-z0-9._-]", "_"))
end

-- The same keys as the co-scheduler makes, closest first.
local function keys_of(job, uid, id)
	local name, argv = clean(job.name or ""), job.argv or {}
	local program = clean((argv[0] or argv[1] or ""):sub(1, 4096):match("^%s*(%S*)"):reverse():match("^[^/]*"):reverse())
	return {
		("variants/%d/%s"):format(uid, id:match("^(.*)%.") or ""),
		("work/%d/%s"):format(uid, id),
		("command/%d/%s/%s"):format(uid, name, program),
		("name/%d/%s"):format(uid, name),
		("pattern/%d/%s"):format(uid, (name:gsub("[0-9]+", "#"))),
		("user/%d"):format(uid),
	}
end

-- Each user has a file, with a line for each profile: its key, then NAME=VALUE, all parted by tabs.
local function find_row(job, id)
	local uid = job.user_id
	local text = uid and read_history(uid)
	for _, key in ipairs(text and keys_of(job, uid, id) or {}) do
		local _, last = text:find("\n" .. key .. "\t", 1, true)
		if last then
			local row = { level = key:match("^%a+") }
			for name, value in text:match("[^\n]*", last):gmatch("\t([%w_]+)=([^\t]*)") do
				row[name] = value
			end
			return row
		end
	end
	return {}
end

-- Marks are in lower case, and hold no character that sacctmgr or `sacct -P` would change. No user's text in one reads as a summary.
local function mark(job, kind, text)
	local own = job.admin_comment and job.admin_comment ~= "" and job.admin_comment .. " " or ""
	job.admin_comment = ("%s[cotenant-%s: %s]"):format(own, kind, (text:lower():gsub("[%c\128-\255%[%]|\"'\\]", ""):gsub("(cotenant%d+)%(", "%1 (")))
end

auto.mark = mark

-- Has the co-scheduler look at the queue, and tells whether it could.
function auto.ring()
	local bell = io.open(auto.dir .. "/bell", "w")
	if bell then
		bell:write("\n")
		bell:close()
	end
	return bell ~= nil
end

-- Tells whether the co-scheduler has found that the site lets nobody change a job.
function auto.changes_are_refused()
	return read("refused") ~= nil
end

-- What one job's history says ---------------------------------------------------------------------

local Past = {}
Past.__index = Past

function auto.recall(job, options, entry, id)
	local sized = (options.share or ""):lower() == "auto"
	return setmetatable({ row = find_row(job, id), entry = entry, sized = sized, asked_mode = (options.mode or "auto"):lower() }, Past)
end

-- Returns the amount that --gpu-share=auto chooses. A job with no history gets first_run, if it can be started again.
function Past:amount(first_run, why_no_restart)
	local row = self.row
	local by_name_alone = row.level == "name" or row.level == "command" -- Its arguments may differ, so the guess may be wrong.
	if row.share and by_name_alone and why_no_restart then
		self.reason = "a whole GPU, since earlier runs are known only by their name, and " .. why_no_restart
		return { fraction = 1 }
	elseif row.share then
		self.reason = row.reason
		return { fraction = tonumber(row.share) or 1, mib = tonumber(row.mib) }
	elseif first_run and not first_run.whole and not why_no_restart then
		self.reason = FIRST_RUN
		return first_run
	end
	self.reason = read("version") and NO_HISTORY or NOT_LEARNING
	if first_run and not first_run.whole then
		self.reason = ("%s. It does not start on %s, since %s"):format(self.reason, first_run.text, why_no_restart)
	end
	return { fraction = 1 }
end

-- Returns the mode by which to choose GPUs.
function Past:mode(kinds, amount, count_on)
	local mig, plain
	for _, kind in ipairs(kinds) do
		mig, plain = mig or kind.mig and kind, plain or not kind.mig
	end
	if self.asked_mode == "auto" and self.entry.name == "shard" and mig and plain and mig.mode == "auto" then
		local count = count_on(mig, "shard", amount)
		self.mig_reason = count <= mig.shard and self.row[("mig_%d_of_%d"):format(count, mig.shard)]
	end
	return self.mig_reason and "mig" or self.asked_mode
end

-- Returns the CPUs and host memory to ask for on a kind of node, given the proportional ones.
function Past:host(kind, cpus, mib)
	if not self.sized then
		return cpus, mib
	end
	-- Only a measured need goes under the proportion. Each of the node's other GPUs keeps a core.
	local needed = tonumber(self.row.cpus) or math.max(cpus, tonumber(self.row.used_cpus) or 0)
	cpus = math.min(math.ceil(needed / kind.threads), math.max(kind.cores - kind.node_gpus + 1, 1)) * kind.threads
	return cpus, math.min(math.max(mib, tonumber(self.row.host_mib) or 0), kind.memory_mib)
end

-- Holding a job for the co-scheduler ---------------------------------------------------------------

local function blank(text)
	return not text or text == ""
end

-- srun and salloc are left out: the filter cannot see their --immediate=SECONDS.
local function can_steer(job)
	local one_node = not job.min_nodes or job.min_nodes <= 1 or job.min_nodes == slurm.NO_VAL
	local alone = (job.het_job_offset or slurm.NO_VAL) == slurm.NO_VAL and (job.cron_job or false) == false
	return not blank(job.script) and one_node and alone and (job.immediate or 0) == 0 and (job.begin_time or 0) == 0
		and job.priority ~= 0 and job.shared ~= 0 and not (job.tres_per_node or ""):find(",")
		and blank(job.req_nodes) and blank(job.features) and blank(job.reservation) and blank(job.dependency)
		and blank(job.prefer) and blank(job.extra) and blank(job.mcs_label) and (job.pn_min_tmp_disk or 0) % slurm.NO_VAL == 0
end

-- The delay is a start time, so it ends by itself. It is set only while the heartbeat is fresh.
local function hold(job, mode)
	local alive_until, seconds = (read("heartbeat") or ""):match("^until=(%d+) hold=(%d+)")
	if not alive_until or os.time() >= tonumber(alive_until) or not can_steer(job) then
		return
	end
	if auto.ring() then
		local start = os.time() + tonumber(seconds)
		mark(job, "hold", ("until=%d mode=%s"):format(start, mode))
		job.begin_time = start
	end
end

function Past:accepted(job)
	local entry, row = self.entry, self.row
	if self.sized then
		local cpus = self.cpus and (" and %d CPU%s"):format(self.cpus, self.cpus == 1 and "" or "s") or ""
		local text = ("--gpu-share=auto chose --gres=%s:%d%s: %s"):format(entry.name, entry.count, cpus, self.reason)
		slurm.log_user("cotenant: %s.", text)
		mark(job, "size", text)
	end
	if self.mig_reason then
		mark(job, "mig", self.mig_reason)
	end
	if row.use then
		mark(job, "use", row.use)
	end
	if row.mode and self.asked_mode == "auto" and not self.mig_reason then
		mark(job, "mode", row.mode)
	end
	if entry.name == "shard" then
		hold(job, self.asked_mode)
	end
end

-- Passes on the verdict of the site's own function. The marks are advice, so a fault in them stops no job.
function auto.conclude(job, past, verdict)
	if past and verdict == slurm.SUCCESS then
		local ok, problem = pcall(past.accepted, past, job)
		if not ok then
			slurm.log_error("cotenant: %s", tostring(problem))
		end
	end
	return verdict
end

return auto
