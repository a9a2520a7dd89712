-- The part of cotenant's submit filter that finds a job's place, and what the site has decided for it.
-- agent/internal/policy makes the same choice on the node.

local Request, gpus = ...

local TERMS = { "one_gpu", "first_run", "extend_time", "max_share", "mode", "limit", "guests", "guests_opt_out" }
local NO_LIMIT = {}

local policy = {}

-- Slurm takes an empty name for none.
local function named(text)
	return not Request.blank(text) and text or nil
end

local function partition_of_reservation(job)
	local reservation = named(job.reservation) and (slurm.reservations or NO_LIMIT)[job.reservation:match("[^,]*")]
	return reservation and named(reservation.partition)
end

local function partitions_of(job, partitions)
	local names, list = named(job.partition) or partition_of_reservation(job), {}
	if not names then
		for name, partition in pairs(partitions) do
			names = partition.flag_default == 1 and name or names
		end
	end
	for name in (names or ""):gmatch("[^,]+") do
		list[#list + 1] = name
	end
	return list
end

local function association_of(job, site, account)
	local associations = site.associations or NO_LIMIT
	return next(associations) and (associations[account .. "/" .. (job.user_name or "")] or associations[account]) or NO_LIMIT
end

-- Returns a job's partitions, account and QOS as Slurm will fill them in, and the limits that go with them.
function policy.place(job, partitions, site)
	local account = (named(job.account) or job.default_account or ""):lower()
	local association = association_of(job, site, account)
	local qos = (named(job.qos) or job.default_qos or association.only_qos or account ~= "" and "normal" or ""):lower()
	local of_qos = site.qos or NO_LIMIT
	local place = {
		partitions = partitions_of(job, partitions), records = {}, is_settled = not Request.blank(job.partition),
		account = account, qos = qos, limits = { association, of_qos[qos] },
	}
	for _, name in ipairs(place.partitions) do
		place.records[#place.records + 1] = partitions[name]
		place.limits[#place.limits + 1] = partitions[name] and of_qos[partitions[name].qos or ""]
	end
	return place
end

local function terms_in(partition, place, site)
	local terms = {}
	for _, entry in ipairs(site.policies or NO_LIMIT) do
		if (not entry.partition or entry.partition[partition]) and (not entry.qos or entry.qos[place.qos])
			and (not entry.account or entry.account[place.account]) then
			for _, key in ipairs(TERMS) do
				terms[key] = entry[key] or terms[key]
			end
		end
	end
	return terms
end

-- Returns a job's terms. Of several partitions, the first that sets a term decides it, but every max_share holds.
function policy.terms(place, site)
	local terms = { max_shares = {} }
	for _, partition in ipairs(place.partitions) do
		local own = terms_in(partition:lower(), place, site)
		terms.one_gpu = terms.one_gpu or own.one_gpu and not own.one_gpu.whole and own.one_gpu or nil
		terms.first_run, terms.extend_time = terms.first_run or own.first_run, terms.extend_time or own.extend_time
		terms.mode, terms.limit = terms.mode or own.mode, terms.limit or own.limit ~= 1 and own.limit or nil
		if own.max_share and own.max_share.fraction ~= 1 then
			table.insert(terms.max_shares, own.max_share)
		end
	end
	return terms
end

-- Tells whether a key that is yes or no is yes in all of a job's partitions.
function policy.says(key, place, site)
	for _, partition in ipairs(place.partitions) do
		if terms_in(partition:lower(), place, site)[key] ~= "yes" then
			return false
		end
	end
	return place.partitions[1] ~= nil
end

-- Returns the max_share that an entry's share is above, or nil. It is rounded up as a request for it would be.
function policy.exceeded(terms, kinds, entry)
	for _, most in ipairs(terms.max_shares) do
		if kinds[1] and not gpus.any(kinds, function(kind) return (entry.count or 1) <= gpus.count_on(kind, entry.name, most) end) then
			return most
		end
	end
end

-- Returns the largest count on each node that the job's QOS and association allow.
function policy.most_by_limits(place, gres, nodes)
	local most = math.huge
	for _, limit in ipairs(place.limits) do
		most = math.min(most, limit["node_" .. gres] or most, limit[gres] and math.floor(limit[gres] / nodes) or most)
	end
	return most
end

-- Returns the largest count that those and max_share allow, or nil if they allow all of a GPU.
function policy.most(terms, place, kinds, gres, nodes)
	local most = policy.most_by_limits(place, gres, nodes)
	for _, amount in ipairs(terms.max_shares) do
		local count = 0
		for _, kind in ipairs(kinds) do
			count = math.max(count, gpus.count_on(kind, gres, amount))
		end
		most = math.min(most, count)
	end
	return most < gpus.whole_of(kinds, gres) and most or nil
end

function policy.has_limits(place)
	return gpus.any(place.limits, function(limit) return limit.shard or limit.mps or limit.cpus or limit.mib end)
end

function policy.check(terms, kinds, entry)
	local most = policy.exceeded(terms, kinds, entry)
	if most then
		Request.refuse("the largest share in this partition, QOS or account is %s. Ask for --gpu-share=%s or less, or submit elsewhere.",
			most.text, most.text)
	end
end

local function milligpu_of(request, place, site)
	local milli = 1000 * request:gpu_count()
	for _, entry in ipairs(request.shares) do
		local kinds = gpus.in_reach(place, site, entry.name)
		for _, kind in ipairs(entry.type and gpus.of_type(kinds, entry.type) or kinds) do
			milli = math.max(milli, math.floor(1000 * (entry.count or 1) / kind[entry.name]) * request:nodes())
		end
	end
	return milli
end

-- Returns a list of licences with the request's GPUs in it, in thousandths, so that one limit can count whole GPUs and shares.
function policy.with_milligpu(licenses, request, place, site)
	local milli, list = milligpu_of(request, place, site), {}
	for item in (licenses or ""):gmatch("[^,;]+") do
		list[#list + 1] = item:match("^[^:=*]*") ~= "milligpu" and item or nil
	end
	list[#list + 1] = milli > 0 and ("milligpu:%d"):format(math.min(milli, 1e9)) or nil
	return table.concat(list, ",")
end

-- Returns why no share can run in a place, and the cure; or nil.
function policy.obstacle(place)
	if gpus.any(place.limits, function(limit) return limit.needs_gpu end) then
		return "the job's QOS demands a whole GPU", "Choose another, or ask your admin to take gres/gpu out of its MinTRES."
	elseif place.records[1] and not gpus.any(place.records, function(partition) return partition.max_share ~= 0 end) then
		return "the job's partition gives out only whole nodes", "Choose another partition."
	end
end

return policy
