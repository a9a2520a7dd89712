-- The part of cotenant's submit filter that makes a share of a request. `plan` changes nothing, so a job
-- for which it fails is still as it came. `apply` rewrites the job, and `accepted` speaks once the site has agreed.

local Request, gpus, policy, host, auto, work = ...
local refuse, given, blank = Request.refuse, Request.given, Request.blank

local Share = {}
Share.__index = Share

local function kinds_for(entry, place, site)
	local kinds = gpus.in_reach(place, site, entry.name)
	return entry.type and gpus.of_type(kinds, entry.type) or kinds
end

-- A share is counted in shards, or in mps where the job can get only that.
local function new_entry(one, place, site)
	local entry = { name = "shard", field = "tres_per_node", type = one and one.type }
	if not kinds_for(entry, place, site)[1] then
		entry.name = "mps"
	end
	return entry
end

local function within(amount, kinds)
	return { fraction = amount.fraction, mib = amount.mib and math.min(amount.mib, gpus.most_mib(kinds)) }
end

-- Sets the entry's type and count. A size that the user did not choose is brought within the GPUs and max_share.
function Share:size(kinds, amount, site)
	local entry, past, terms = self.entry, self.past, self.terms
	if past.sized then
		local why_not = work.why_no_restart(self.request.job, site) or auto.changes_are_refused() and "the site lets no job be changed" or nil
		amount, self.facts.restart = past:amount(terms.first_run, why_not), not why_not
	end
	amount = (self.imposed or past.sized) and within(amount, kinds) or amount
	local mode = past:mode(kinds, amount, gpus.count_on)
	if past.asked_mode == "auto" and terms.mode and terms.mode ~= "auto" and gpus.offers_mode(kinds, terms.mode) then
		mode, past.mig_reason = terms.mode, nil
	end
	kinds = gpus.for_mode(kinds, mode, entry)
	self.kinds = gpus.fit(kinds, entry, amount)
	local wanted = entry.count
	for _ in ipairs((self.imposed or past.sized) and terms.max_shares or {}) do
		local most = policy.exceeded(terms, self.kinds, entry)
		self.kinds = most and gpus.fit(self.kinds, entry, within(most, self.kinds)) or self.kinds
	end
	local most = policy.most(terms, self.place, self.kinds, entry.name, self.request:nodes())
	if past.sized and most and most > 0 then
		self:keep_within(most)
	end
	if past.sized and entry.count < wanted then
		past.reason = ("that is the most that its partition, QOS or account allows. It would have got %d: %s"):format(wanted, past.reason)
	end
	self.amount, self.facts.most = amount, most
	policy.check(terms, self.kinds, entry)
end

-- Lowers the count, on a GPU in MIG mode to that of an instance.
function Share:keep_within(most)
	local entry = self.entry
	for count = entry.count > most and most or 0, 1, -1 do
		if not gpus.any(self.kinds, function(kind) return gpus.count_on(kind, entry.name, { count = count }) > most end) then
			self.kinds = gpus.fit(self.kinds, entry, { count = count })
			return
		end
	end
end

-- Returns who chose the size, in the words of share.Sizer.
local function sizer(imposed, past, amount)
	return imposed and "policy" or past.sized and "auto" or amount.mib and "memory" or amount.fraction and "percent" or nil
end

-- Makes a share of what one_gpu: auto has chosen.
function Share.from_history(fields)
	fields.imposed = true
	return setmetatable(fields, Share)
end

-- Returns the share that a job asks for or, if it is imposed, gets in place of one GPU. It is nil if there is nothing to change.
function Share.plan(request, place, site, terms, imposed)
	local asked, one = request.options.share, request:one_gpu()
	local entry = request.shares[1] or new_entry(one, place, site)
	local id = work.id(request.job)
	local past = auto.recall(request.job, request.options, entry, id)
	local amount = imposed and terms.one_gpu or asked and not past.sized and Request.read_amount(asked) or { count = entry.count or 1 }
	local kinds = kinds_for(entry, place, site)
	local obstacle, cure = policy.obstacle(place)
	if obstacle then
		refuse("a share cannot be had, since %s. %s", obstacle, cure)
	elseif not kinds[1] and (asked or imposed) then
		refuse("no GPU that this job can get is shared. Choose another partition or type: `sinfo -o '%%P %%G'` shows where the shards are.")
	elseif not kinds[1] or entry.field ~= "tres_per_node" then
		return policy.check(terms, kinds, entry) -- Slurm refuses the first, unless the table is out of date
	end
	local self = setmetatable({ request = request, place = place, terms = terms, entry = entry, past = past, one = one, imposed = imposed }, Share)
	self.facts = { id = id, by = sizer(imposed, past, amount) }
	self:size(kinds, amount, site)
	return self
end

-- Returns why a policy cannot put a share in place of this job's GPU, and the cure; or nil.
function Share.obstacle_to_policy(request, place, site)
	local job = request.job
	local obstacle, cure = request:obstacle()
	if obstacle then
		return obstacle, cure
	elseif request.client.steps == "whole" or blank(job.script) and not request.client.steps then
		return "its steps would still ask for a whole GPU", "Use --gpu-share in its place, and ask your admin to run `cotenant doctor`."
	elseif gpus.any(place.records, function(partition) return partition.max_share == 0 end) then
		return "a partition that it names gives out only whole nodes", "Leave that one out."
	end
	local is_choosy = not (blank(job.features) and blank(job.req_nodes) and blank(job.reservation))
	for _, kind in ipairs(kinds_for({ name = "count", type = request:one_gpu().type }, place, site)) do
		if kind.mode == "observed" then
			return "some GPUs that it can get are only observed", "Use --gpu-share in its place."
		elseif is_choosy and kind.shard + kind.mps == 0 then
			return "the nodes that it asks for may have no shared GPU", "Use --gpu-share in its place."
		end
	end
end

-- Returns the share that a policy gives a job in place of one GPU, or nil. Where that would cost the job its
-- run it keeps the GPU, unless max_share forbids that.
function Share.by_policy(request, place, site, terms)
	local one = terms.one_gpu and request:one_gpu()
	local options, binds = request.options, terms.max_shares[1]
	if not one or not one.in_all and (request:asks_for_several_nodes() or request:allows_several_nodes() and not binds) then
		return nil
	end
	local ok, result = pcall(function()
		local obstacle, cure = Share.obstacle_to_policy(request, place, site)
		if obstacle then
			refuse("this job cannot have a share, since %s. %s", obstacle, cure)
		end
		return Share.plan(request, place, site, terms, true)
	end)
	if ok then
		return result
	elseif type(result) ~= "table" then
		error(result, 0)
	elseif binds or options.mode or options.limit or options.grow then
		refuse("one GPU means a share here, but %s", result.refusal)
	end
	slurm.log_user("cotenant: one GPU means a share here, but the job keeps a whole one%s: %s", terms.limit and ", with no cap" or "", result.refusal)
end

function Share:apply(site)
	local request, job = self.request, self.request.job
	local per_gpu = request:drop_gpu(self.one or {})
	request:write(self.entry, site)
	host.count_once(request, per_gpu)
	local add_host = self.add_host or host.add
	add_host(self, site, per_gpu)
	if self.past.sized and self.facts.restart then
		local per_gpu_count, gpu_mib = gpus.whole_of(self.kinds, self.entry.name)
		self.facts.of, self.facts.gpu_mib, self.facts.limited = per_gpu_count, not blank(job.array_inx) and gpu_mib, policy.has_limits(self.place)
		host.note_whole(self, site)
	end
	if request.options.grow and not blank(job.script) then
		job.requeue = 1 -- whatever the site's JobRequeue
	end
end

-- The site's own function may have moved the job since it was planned.
function Share:check_again(place, site)
	self.terms = policy.terms(place, site)
	self.place = place
	policy.check(self.terms, self.kinds, self.entry)
end

-- Returns one line, or nil for a job that has just what it asked for.
function Share:explain()
	local entry, terms, options = self.entry, self.terms, self.request.options
	local percent = gpus.percent_of(self.kinds, entry)
	local held = ("%s of a GPU (--gres=%s:%d, with %.1f GiB of GPU memory)"):format(
		percent, entry.name, entry.count, gpus.least_mib(self.kinds, entry) / 1024)
	local sentences = {}
	if self.facts.by == "history" then
		sentences[1] = self.reason and ("this job gets %s in place of a whole one: %s."):format(held, self.reason)
			or ("this array's tasks start with %s. Once two have completed, those that wait get what those needed."):format(held)
		sentences[2] = "If a share proves too small, the script starts again on all of a GPU. To keep yours, add --no-requeue."
	elseif self.imposed then
		sentences[1] = ("one GPU means a share here: this job gets %s."):format(held)
		local most = policy.exceeded(terms, self.kinds, { name = entry.name, count = entry.count + 1 })
		sentences[2] = most and "That is the most." or terms.max_shares[1] and ("The most is --gpu-share=%s."):format(terms.max_shares[1].text)
			or ("For %s, add --gpu-share=100%%."):format(terms.limit and "all of a GPU's memory" or "a whole GPU")
	elseif options.share and not self.past.sized and (self.amount.mib or percent ~= ("%.3g%%"):format(100 * self.amount.fraction)) then
		sentences[1] = ("--gpu-share=%s becomes %s."):format(options.share, held)
	end
	local own_limit = options.limit and Request.read_amount(options.limit).fraction
	if terms.limit and not (own_limit and own_limit <= terms.limit) then
		sentences[#sentences + 1] = ("The site %s this job's compute at %.3g%% of the GPU."):format(
			self.place.partitions[2] and "may, by its partition, cap" or "caps", 100 * terms.limit)
	end
	return sentences[1] and table.concat(sentences, " ")
end

-- Marks the job with its options, as share.Options has them, if a node may admit it without them. srun brings
-- them to only one node or component unchanged, and a job of salloc may be found before its first step.
function Share.mark_options(request, is_part)
	local job, options, words = request.job, request.options, {}
	for _, key in ipairs({ "mode", "limit", "grow", "interposer", "alone" }) do
		words[#words + 1] = options[key] and key .. "=" .. (key == "grow" and "on" or options[key]:gsub(" ", ""))
	end
	if is_part or words[1] and (blank(job.script) or request:allows_several_nodes() or (given(job.num_tasks, slurm.NO_VAL) or 1) > 1) then
		auto.mark(job, "options", table.concat(words, " "))
	end
end

function Share:accepted(job)
	local line, terms, place = self:explain(), self.terms, self.place
	if line then
		slurm.log_user("cotenant: %s", line)
	end
	Share.mark_options(self.request, (job.het_job_offset or slurm.NO_VAL) ~= slurm.NO_VAL)
	if (terms.mode or terms.limit) and not place.partitions[2] then -- for a node whose own settings lack the policy
		auto.mark(job, "policy", ("mode=%s limit=%g in=%s/%s/%s"):format(terms.mode or "-", terms.limit or 0, place.partitions[1], place.qos, place.account))
	end
	if self.facts.by == "history" then
		local reason = self.reason or "what earlier tasks of its array needed, or all of a GPU until two had completed"
		auto.mark(job, "size", "one_gpu: auto chose its share: " .. reason)
	end
	self.facts.count = self.facts.restart and self.entry.count
	auto.mark(job, "work", work.describe(self.facts))
	if self.facts.restart then
		auto.ring()
	end
	self.past:accepted(job)
end

return Share
