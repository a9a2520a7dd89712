-- The part of cotenant's submit filter that knows a job by what it runs, and writes the mark by which
-- the node and the co-scheduler know it too. agent/slurm/marks_work.go reads that mark.

local MOST_TEXT = 32768 -- of a longer script, this much of its start and of its end count
local MOST_WORDS = 64 -- arguments, and variables
local MARKED = { "id", "by", "most", "restart", "of", "count", "gpu_mib", "least", "cpus", "mib", "limited", "trial", "trial_mib" }
local UUID = ("%x"):rep(8) .. ("%-" .. ("%x"):rep(4)):rep(3) .. "%-" .. ("%x"):rep(12)
-- What tools make anew for each run says nothing of the work. Other numbers do, such as a batch's size.
local NOISE = {
	UUID,
	"/%x%x/" .. ("%x"):rep(30), -- Nextflow's folder for a task
	"%f[%w]tmp%." .. ("[%w_]"):rep(8) .. "[%w_]*",
	"%d%d%d%d%-%d%d%-%d%d[T_/ ]%d%d[%-:]?%d%d[%-:]?%d%d",
	"[Ss][Ee][Ee][Dd][= ]%d+",
}
-- These differ from one login to the next, or are set when the job starts.
local UNSTEADY = { PATH = true, LD_LIBRARY_PATH = true, PWD = true, OLDPWD = true, TMPDIR = true, HOSTNAME = true, CUDA_VISIBLE_DEVICES = true }

local work = {}

local function shortened(text)
	return #text > 2 * MOST_TEXT and text:sub(1, MOST_TEXT) .. #text .. text:sub(-MOST_TEXT) or text
end

-- Two sums, each small enough for Lua 5.1's numbers to hold exactly.
local function digest(text)
	local first, second = 1, 1
	for at = 1, #text, 2 do
		local high, low = text:byte(at, at + 1)
		local pair = high * 256 + (low or 0)
		first, second = (first * 65599 + pair) % 2147483647, (second * 131071 + pair) % 2147483629
	end
	return ("%08x%08x"):format(first, second)
end

-- Returns a script without its comments, so that a change to an #SBATCH line keeps the job's history.
local function commands_of(job)
	return (("\n" .. shortened(job.script or "")):gsub("\n#[^\n]*", ""))
end

local function add_variables(parts, job, commands)
	local environment, seen, count = job.script and job.environment or {}, {}, 0
	parts[#parts + 1] = environment.SLURM_EXPORT_ENV
	for name in commands:gmatch("%${?([%a_][%w_]*)") do
		if count < MOST_WORDS and not seen[name] and not UNSTEADY[name] and not name:find("^SLURM_") then
			seen[name], count = true, count + 1
			parts[#parts + 1] = name .. "=" .. (environment[name] or ""):sub(1, 1024)
		end
	end
end

-- Returns the digest of a job's name, folder, commands and arguments, and of the variables that they read. If the
-- job has a name of its own, the digest of all that without its numbers comes first, and then a dot.
function work.id(job)
	local commands, name, argv = commands_of(job), (job.name or ""):sub(1, 1024):gsub(UUID, ""), job.argv or {}
	local parts = { commands:find("SLURM_JOB_NAME", 1, true) and name or name:gsub("%d+", "#"), shortened(job.work_dir or "") }
	local rule = commands:find("--snakefile", 1, true) and commands:match("%-%-allowed%-rules%s(%S+)")
	if rule then -- Snakemake's command lists each job's own files.
		parts[3] = (commands:match("%-%-snakefile%s(%S+)") or "") .. " " .. rule
	else
		parts[3] = commands
		for at = commands == "\n" and 0 or 1, MOST_WORDS do -- A script's own path may be a temporary file's.
			parts[#parts + 1] = argv[at] and shortened(argv[at])
		end
		add_variables(parts, job, commands)
	end
	local text = shortened(table.concat(parts, "\0"))
	for _, pattern in ipairs(NOISE) do
		text = text:gsub(pattern, "")
	end
	local is_named = name ~= "" and name == job.name and name ~= "wrap" and name ~= "sbatch"
	return (is_named and digest(name .. text:gsub("%d[%d.]*", "#")):sub(1, 12) .. "." or "") .. digest(text)
end

-- Returns why the job cannot be started a second time, or nil.
function work.why_no_restart(job, site)
	if not job.script or job.script == "" then
		return "it is no batch job"
	elseif job.requeue == 0 or job.requeue ~= 1 and not site.job_requeue then
		return "it may not be requeued, which --requeue would allow"
	elseif (job.het_job_offset or slurm.NO_VAL) ~= slurm.NO_VAL or job.cron_job then
		return "it is part of a larger job"
	elseif job.script:find("submitit.core._submit", 1, true) then
		return "submitit takes a job that is started again for one that failed"
	end
end

-- Tells whether the job's steps may ask for CPUs or memory of their own.
function work.has_choosy_steps(job)
	local commands = commands_of(job)
	return commands:find("srun[%s\\]+[%-$\"]") ~= nil or commands:find("mpirun", 1, true) ~= nil or commands:find("mpiexec", 1, true) ~= nil
end

function work.describe(facts)
	local words = {}
	for _, key in ipairs(MARKED) do
		local value = facts[key]
		words[#words + 1] = value and key .. "=" .. (value == true and "yes" or type(value) == "number" and ("%.10g"):format(value) or value) or nil
	end
	return table.concat(words, " ")
end

return work
