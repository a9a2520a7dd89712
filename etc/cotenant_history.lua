-- The part of cotenant's submit filter that applies one_gpu: auto. A job gets a share only if the co-scheduler
-- has firm evidence about it, and only if it could be started again on what it first asked for.

local Request, gpus, policy, host, auto, work, Share = ...

local history = {}

-- A job that keeps its GPU is only marked, so that it is known next time.
local Kept = {}
Kept.__index = Kept

function Kept:accepted(job)
	auto.mark(job, "size", self.reason)
	auto.mark(job, "work", work.describe(self.facts))
	if self.facts.use then
		auto.mark(job, "use", self.facts.use)
	end
	if self.facts.restart then
		auto.ring()
	end
end

local function is_array(job)
	return not Request.blank(job.array_inx)
end

-- Returns the kinds of GPU on which the job's share would run, and its entry; or nil and the reason.
local function kinds_for(request, place, site)
	local entry = { name = "shard", field = "tres_per_node", type = request:one_gpu().type }
	local all = gpus.in_reach(place, site, "count")
	all = entry.type and gpus.of_type(all, entry.type) or all
	local plain = gpus.where(all, function(kind) return not kind.mig end)
	local shared = gpus.where(plain, function(kind) return kind.shard > 0 end)
	if not shared[1] then
		return nil, "no GPU that it can get has shards outside MIG mode"
	elseif #plain < #all then
		entry.type = plain[1].type
		if entry.type == "" or #gpus.of_type(all, entry.type) ~= #plain then
			return nil, "no one type of GPU would keep it from those in MIG mode"
		end
	end
	return shared, entry, #shared == #plain
end

local function obstacle_to(request, place, site)
	local job = request.job
	if next(request.options) then
		return "it has a --gpu- option of its own"
	elseif request.client.deadline then
		return "its --deadline leaves no time for a slower run, or a second one"
	elseif request:allows_several_nodes() and not request:one_gpu().in_all then
		return "it may run on several nodes"
	end
	return work.why_no_restart(job, site) or Share.obstacle_to_policy(request, place, site) or policy.obstacle(place)
end

-- Returns the count that the job's history gives it on every kind, or nil and the reason.
local function count_for(past, kinds, terms, facts)
	local row, count = past.row, 0
	if not row.firm then
		return nil, row.doubt or "it has not been measured yet"
	end
	local amount = { fraction = math.max(tonumber(row.share) or 1, facts.least or 0), mib = tonumber(row.mib) }
	for _, kind in ipairs(kinds) do
		count = math.max(count, gpus.count_on(kind, "shard", amount))
	end
	if gpus.any(kinds, function(kind) return count >= kind.shard end) or policy.exceeded(terms, kinds, { name = "shard", count = count }) then
		return nil, row.reason
	end
	return count, row.reason
end

-- Returns the job's share; or nil, and the reason for which it keeps its GPU. It fills in the facts for the mark.
local function plan(request, place, site, terms, facts)
	local job, obstacle = request.job, obstacle_to(request, place, site)
	if obstacle then
		return nil, obstacle
	end
	local kinds, entry, all_shared = kinds_for(request, place, site)
	if not kinds then
		return nil, entry
	end
	local per_gpu, gpu_mib = gpus.whole_of(kinds, "shard")
	if policy.most_by_limits(place, "shard", 1) < per_gpu then
		return nil, "its QOS or account would not let it have all of a GPU's shards, should a share prove too small"
	end
	facts.restart, facts.of, facts.least = true, per_gpu, terms.extend_time and 1 / terms.extend_time
	facts.most, facts.limited = policy.most(terms, place, kinds, "shard", 1), policy.has_limits(place)
	facts.gpu_mib = is_array(job) and all_shared and gpu_mib or nil
	if auto.changes_are_refused() then
		return nil, "the site's slurm_job_modify would not let its GPU be given back"
	end
	local past = auto.recall(job, request.options, entry, facts.id)
	facts.use = past.row.use
	local count, reason = count_for(past, kinds, terms, facts)
	if not count and not facts.gpu_mib then
		return nil, reason
	end
	entry.count = count or per_gpu -- Slurm lets a pending job change its count of shards, but not go from a GPU to shards.
	return Share.from_history({
		request = request, place = place, terms = terms, entry = entry, past = past, kinds = kinds, facts = facts,
		one = request:one_gpu(), reason = count and reason,
	})
end

-- Returns the share that takes the place of a job's one GPU; or nil, and what marks the job instead.
function history.plan(request, place, site, terms)
	local one = request:one_gpu()
	if not one or Request.blank(request.job.script) or not one.in_all and request:asks_for_several_nodes() then
		return nil
	end
	local facts = { id = work.id(request.job), by = terms.one_gpu.dry_run and "trial" or "history" }
	local share, reason = plan(request, place, site, terms, facts)
	if share and not terms.one_gpu.dry_run then
		share.add_host = host.add_from_history
		return share
	elseif share and share.reason then
		facts.trial, facts.trial_mib = share.entry.count, gpus.least_mib(share.kinds, share.entry)
		reason = ("in this dry run, it would have got --gres=shard:%d: %s"):format(facts.trial, share.reason)
	end
	reason = "one_gpu: auto left it a whole GPU: " .. (reason or "in this dry run, its tasks would have been sized once two had completed")
	return nil, setmetatable({ facts = facts, reason = reason }, Kept)
end

-- A waiting job that may no longer be requeued would be lost if its share proved too small.
function history.check_change(change, record)
	local whole = change.requeue == 0 and (record.admin_comment or ""):match("%[cotenant%-work: [^%]]*by=history [^%]]*of=(%d+)")
	local count = whole and (change.tres_per_node or record.tres_per_node or ""):match("shard[^,]-[:=](%d+)%f[,%z]")
	if count and tonumber(count) < tonumber(whole) and (record.job_state or 0) % 256 == 0 then
		Request.refuse("this job has a share from its history, and needs a requeue if that is too small. Add Gres=shard:%d to this change.", tonumber(whole))
	end
end

return history
