-- The part of cotenant's submit filter that chooses GPUs, and counts a share on them.
-- A kind is a row of the table: the GPUs of one type on nodes of one shape.

local Request = ...
local refuse = Request.refuse

local TOLERANCE = 1e-9 -- so that 0.3 x 10 shards is 3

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

local function kinds_in_reach(place, site, gres)
	local offering = select_where(site.kinds, function(kind) return (kind[gres] or 0) > 0 end)
	local reachable = select_where(offering, function(kind)
		for _, name in ipairs(place.partitions) do
			if kind.partitions[name] then
				return true
			end
		end
	end)
	-- The site's own function may yet move a job that named no partition to one with GPUs.
	return (reachable[1] or place.is_settled) and reachable or offering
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

-- Tells whether a mode can be had on any of the kinds.
local function offers_mode(kinds, mode)
	return any(kinds, mode == "mig" and is_mig or is_not_mig)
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

-- Returns the least GPU memory that a job can allocate in an entry's share of any of the kinds.
local function least_mib(kinds, entry)
	local least = math.huge
	for _, kind in ipairs(kinds) do
		local mib = math.floor(kind.free_mib * entry.count / kind[entry.name]) - kind.overhead_mib
		for _, size in ipairs(kind.mig or {}) do
			mib = size.shards == entry.count and size.mib or mib
		end
		least = math.min(least, mib)
	end
	return least
end

-- Returns the largest part of a GPU that an entry's share is, as in "37.5%".
local function percent_of(kinds, entry)
	local per_gpu = math.huge
	for _, kind in ipairs(kinds) do
		per_gpu = math.min(per_gpu, kind[entry.name])
	end
	return ("%.3g%%"):format(100 * entry.count / per_gpu)
end

-- Returns the count of the largest whole GPU among the kinds. If all have that count outside MIG mode, it also
-- returns the memory of the smallest, by which a job's count can be worked out again later.
local function whole_of(kinds, gres)
	local per_gpu, free_mib = 0, math.huge
	for _, kind in ipairs(kinds) do
		per_gpu, free_mib = math.max(per_gpu, kind[gres]), math.min(free_mib, kind.free_mib)
	end
	return per_gpu, not any(kinds, function(kind) return kind.mig or kind[gres] ~= per_gpu end) and free_mib or nil
end

local function refuse_too_small(kinds, entry)
	local least = math.huge
	for _, kind in ipairs(kinds) do
		least = math.min(least, kind.mode == "observed" and 1 or count_on(kind, entry.name, { mib = 1 }))
	end
	if entry.count < least then
		refuse("--gres=%s:%d is too little GPU memory for a CUDA context. Ask for at least --gres=%s:%d.", entry.name, entry.count, entry.name, least)
	end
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
		refuse_too_small(placeable, entry)
		return placeable
	elseif entry.type or not commonest_type(holding) then
		refuse("some GPUs that this job can get are too small for its share, and no Type= tells them apart. " ..
			"Choose a partition that has only larger ones, or use --gres=%s:N.", gres)
	end
	return fit(narrow(kinds, holding, entry), entry, amount)
end

-- Gives an untyped request for whole GPUs the type of the plain ones, where they have just one.
local function keep_off_mig(request, place, site)
	local kinds = kinds_in_reach(place, site, "count")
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
		request:write(entry, site)
	end
end

return {
	any = any, in_reach = kinds_in_reach, of_type = of_type, offers_mode = offers_mode, for_mode = kinds_for_mode, count_on = count_on,
	fit = fit, most_mib = most_mib, least_mib = least_mib, percent_of = percent_of, keep_off_mig = keep_off_mig,
	where = select_where, whole_of = whole_of,
}
