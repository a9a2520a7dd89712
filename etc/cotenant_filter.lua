-- cotenant's submit filter. Add this as the last line of your job_submit.lua:
--
--   slurm_job_submit = dofile("/usr/lib/cotenant/cotenant_filter.lua").around(slurm_job_submit)
--
-- It checks a job's request for a GPU share, applies the site's policies, turns the share into shards,
-- and adds its cores and host memory. It knows the cluster only from the table that
-- `cotenant filter-table` writes, so it never waits on anything.
--
-- Read it from the end. A job that names no GPU but a share is sized before the site's own function
-- runs. One that names a GPU reaches that function as it was written, and is sized after it. Any part
-- can `refuse` the job.

local DEFAULT_TABLE = "/etc/cotenant/gpus.lua"
local HOME = debug.getinfo(1, "S").source:match("^@(.-)[^/]*$")

local function load_part(name, ...)
	return assert(loadfile(HOME .. "cotenant_" .. name .. ".lua"))(...)
end

local auto = load_part("auto")
local Request = load_part("request")
local gpus = load_part("gpus", Request)
local policy = load_part("policy", Request, gpus)
local work = load_part("work")
local host = load_part("host", Request, work)
local Share = load_part("share", Request, gpus, policy, host, auto, work)
local history = load_part("history", Request, gpus, policy, host, auto, work, Share)
local guest = load_part("guest", Request, gpus, policy)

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

-- Submitting -------------------------------------------------------------------------------------

local function log_fault(problem)
	slurm.log_error("cotenant: %s", tostring(problem))
end

-- Returns the job's share, or nil if it left the job as it was.
local function size_own_share(request, partitions, site, is_settled)
	request:check_share()
	if not site then
		return request.options.share and Request.refuse(
			"--gpu-share needs the table of this cluster's GPUs. Use --gres=shard:N, or ask your admin to run `cotenant filter-table`.")
	end
	local place = policy.place(request.job, partitions, site)
	place.is_settled = place.is_settled or is_settled
	local share = Share.plan(request, place, site, policy.terms(place, site))
	if share then
		share:apply(site)
	end
	return share
end

-- Returns the job's share, or what marks a job that keeps its GPU, or nil.
local function size_gpus(request, partitions, site)
	local place = site and policy.place(request.job, partitions, site)
	local share, kept
	if site then
		place.is_settled = true
		local terms = policy.terms(place, site)
		share, kept = (terms.one_gpu and terms.one_gpu.auto and history.plan or Share.by_policy)(request, place, site, terms)
	end
	if share then
		request.options.share = "by policy"
		request:check_share()
		share:apply(site)
		return share
	end
	Share.mark_options(request)
	request.options.interposer, request.options.alone = nil, nil -- a whole-GPU job may turn its meter off, and keep guests away
	if next(request.options) then
		request:check_share()
	elseif site then
		gpus.keep_off_mig(request, place, site)
	end
	return kept
end

local function before_site(job, partitions, site)
	local request = Request.read(job):restored(site)
	local options = request.options -- of which two are for whole GPUs too, and --exclusive brings those unasked
	local needs_share = options.share or options.mode or options.limit or options.grow
	if not options.guest and (request.shares[1] or needs_share and not request:asks_for_gpus()) then
		return size_own_share(request, partitions, site)
	end
end

-- The site's function may have moved the job, or given it a GPU.
local function after_site(job, partitions, site, share)
	if share then
		share:check_again(policy.place(job, partitions, site), site)
		return share
	end
	local request = Request.read(job)
	if request.shares[1] or not request:asks_for_gpus() then
		return nil
	end
	if request.options.share then
		return size_own_share(request, partitions, site, true)
	end
	local ok, result = pcall(size_gpus, request, partitions, site)
	if not ok and type(result) == "table" then
		error(result, 0)
	end
	return ok and result or not ok and log_fault(result) -- a fault here must not stop a job that asks for no share
end

-- Newer Slurm allows licences only in a job's first component, and none in a list beside alternatives.
local function takes_licences(job)
	return not Request.given(job.het_job_offset, slurm.NO_VAL) and not (job.licenses or ""):find("|")
end

local function count_for_limits(job, partitions, site)
	if site and site.milligpu and takes_licences(job) then
		job.licenses = policy.with_milligpu(job.licenses, Request.read(job), policy.place(job, partitions, site), site)
	end
end

-- Changing a job ---------------------------------------------------------------------------------

local CHANGEABLE = { "partition", "qos", "account", "tres_per_node", "tres_per_job", "tres_per_task", "licenses" }

-- Returns the job as it will be, or nil if the change leaves its size and place alone.
local function changed_job(change, record)
	local nodes, tasks = Request.given(change.min_nodes, slurm.NO_VAL), Request.given(change.num_tasks, slurm.NO_VAL)
	local job = { user_name = record.user_name, het_job_offset = record.het_job_offset, min_nodes = nodes or record.min_nodes, num_tasks = tasks or 1 }
	local differs = nodes or tasks
	for _, field in ipairs(CHANGEABLE) do
		job[field], differs = change[field] or record[field], differs or change[field]
	end
	job.qos, job.account = Request.blank(job.qos) and record.qos or job.qos, Request.blank(job.account) and record.account or job.account
	return differs and job
end

-- Keeps `scontrol update` from taking a job around max_share, unless an admin runs it, or around a limit on milligpu.
local function check_change(change, record, partitions, site, by_owner)
	if by_owner then
		guest.check_change(change, record, site)
	end
	history.check_change(change, record)
	local job = site and changed_job(change, record)
	if not job then
		return
	end
	local request, place = Request.read(job), policy.place(job, partitions, site)
	local terms, obstacle, cure = policy.terms(place, site), policy.obstacle(place)
	if by_owner and request.shares[1] and obstacle and (change.partition or change.qos) then
		Request.refuse("this job has a share, which cannot run there, since %s. %s", obstacle, cure)
	end
	for _, entry in ipairs(by_owner and request.shares or {}) do
		policy.check(terms, gpus.in_reach(place, site, entry.name), entry)
	end
	if by_owner and terms.one_gpu and not terms.one_gpu.auto and terms.max_shares[1] and request:one_gpu() and not request:asks_for_several_nodes() then
		Request.refuse("one GPU means a share there, and a job in the queue cannot be given one. Submit it again.")
	end
	local licenses = site.milligpu and takes_licences(job) and policy.with_milligpu(job.licenses, request, place, site)
	if licenses and licenses ~= (job.licenses or "") and (change.licenses or change.tres_per_node or change.tres_per_job or job.min_nodes ~= record.min_nodes) then
		change.licenses = licenses
	end
end

-- The way in -------------------------------------------------------------------------------------

-- Slurm accepts a job whose filter raises an error, so every error must become a refusal.
local function turn_away(problem)
	if type(problem) == "table" and problem.refusal then
		slurm.log_user("cotenant: %s", problem.refusal)
		return slurm.ESLURM_INVALID_GRES or slurm.ERROR -- Slurm 22.05 does not give Lua the first
	end
	log_fault(problem)
	slurm.log_user("cotenant: the submit filter failed on this request. Tell your admin: slurmctld's log has the cause.")
	return slurm.ERROR
end

local function submit(job, partitions, uid, current_table, site_submit)
	local ok, result = true, nil
	if not Request.is_plain(job) then
		ok, result = pcall(before_site, job, partitions, current_table())
	end
	if not ok then
		return turn_away(result)
	end
	-- Slurm accepts a job on which the site's function fails, so we must still size it.
	local ran, verdict = pcall(site_submit, job, partitions, uid)
	if not ran then
		slurm.log_error("job_submit.lua: %s", tostring(verdict))
	elseif type(verdict) == "number" and verdict ~= slurm.SUCCESS then
		return verdict
	end
	if Request.is_plain(job) then
		return slurm.SUCCESS
	end
	ok, result = pcall(function()
		local site = current_table()
		local share = guest.apply(Request.read(job), partitions, site, auto.mark) or after_site(job, partitions, site, result)
		count_for_limits(job, partitions, site)
		return share
	end)
	return not ok and turn_away(result) or auto.conclude(job, result, slurm.SUCCESS)
end

local function accept() return slurm.SUCCESS end

local cotenant = {}

-- Returns a slurm_job_submit that runs the filter around the site's own function, if it has one.
-- It also wraps the slurm_job_modify that the script has defined.
function cotenant.around(site_submit, table_path, pack_dir)
	auto.dir, site_submit = pack_dir or auto.dir, site_submit or accept
	local current_table, site_modify, modifying = watch_table(table_path or DEFAULT_TABLE), rawget(_G, "slurm_job_modify") or accept, false
	rawset(_G, "slurm_job_modify", function(change, record, partitions, uid)
		modifying = true -- some sites pass each change to slurm_job_submit, though it is no new job
		-- The site may refuse a node's update of a running job's figures, but must not make more of it, such as a new time limit.
		local is_live = (change.admin_comment or ""):find("[cotenant-live: ", 1, true)
		local ran, verdict = pcall(site_modify, is_live and setmetatable({}, { __index = change }) or change, record, partitions, uid)
		modifying = false
		local ok, problem = pcall(check_change, change, record, partitions, current_table(), uid ~= 0 and uid == record.user_id)
		if not ok and type(problem) == "table" then
			turn_away(problem)
			return slurm.ESLURM_ACCOUNTING_POLICY -- Slurm 22.05 shows the owner only this error's own words
		elseif not ok then
			log_fault(problem)
		end
		return not ran and error(verdict, 0) or verdict
	end)
	return function(job, partitions, uid)
		if modifying then
			return site_submit(job, partitions, uid)
		end
		return submit(job, partitions, uid, current_table, site_submit)
	end
end

return cotenant
