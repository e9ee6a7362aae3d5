-- String patterns that can be stopped.
--
-- No hook fires inside Lua's own matcher, and a pattern that backtracks can keep it busy for years. It is used when
-- the worst case for the pattern and the length of the subject is short. Otherwise the matcher here takes over.
local checkpoint, most_steps = ...

local error, select, setmetatable, tostring, type = error, select, setmetatable, tostring, type
local byte, char, sub = string.byte, string.char, string.sub
local find, match, gmatch, gsub = string.find, string.match, string.gmatch, string.gsub
local concat, unpack, tointeger, huge = table.concat, table.unpack, math.tointeger, math.huge

local STEPS_WITHOUT_CHECKPOINT = 1e5
local PLAIN_WINDOW_STEPS = tointeger(most_steps) * 10 -- memcmp is quick
local MOST_CAPTURES = 32
local UNFINISHED, POSITION = -1, -2

local function cache(build)
  return setmetatable({}, { __mode = "v", __index = function(self, key)
    local value = build(key)
    self[key] = value
    return value
  end })
end

local members = cache(function(class)
  local set = {}
  for code = 0, 255 do set[code] = find(char(code), "^" .. class) ~= nil end
  return set
end)

-- The position after the single-character class at `at`, or nil and what is wrong with it.
local function class_end(pattern, at)
  local first = sub(pattern, at, at)
  if first == "%" then
    if at == #pattern then return nil, "malformed pattern (ends with '%')" end
    return at + 2
  end
  at = at + 1
  if first ~= "[" then return at end
  if sub(pattern, at, at) == "^" then at = at + 1 end
  repeat
    if at > #pattern then return nil, "malformed pattern (missing ']')" end
    at = at + (sub(pattern, at, at) == "%" and 2 or 1)
  until sub(pattern, at, at) == "]"
  return at + 1
end

local function parse_item(pattern, at)
  local one, two = sub(pattern, at, at), sub(pattern, at, at + 1)
  if two == "()" then return { kind = "open", length = POSITION }, at + 2 end
  if one == "(" then return { kind = "open", length = UNFINISHED }, at + 1 end
  if one == ")" then return { kind = "close" }, at + 1 end
  if two == "$" then return { kind = "end" }, at + 1 end
  if find(two, "^%%%d") then return { kind = "again", index = byte(two, 2) - 48 }, at + 2 end
  if two == "%b" then
    if at + 3 > #pattern then return nil, "malformed pattern (missing arguments to '%b')" end
    return { kind = "balanced", anchored = "^" .. sub(pattern, at, at + 3) }, at + 4
  end
  local frontier = two == "%f"
  if frontier then
    at = at + 2
    if sub(pattern, at, at) ~= "[" then return nil, "missing '[' after '%f' in pattern" end
  end
  local after, problem = class_end(pattern, at)
  if not after then return nil, problem end
  local class = sub(pattern, at, after - 1)
  if frontier then return { kind = "frontier", class = class }, after end
  if find(class, "^[^%w.]$") then class = "%" .. class end
  local repeats = match(pattern, "^[*+?-]", after)
  return { kind = "class", class = class, repeats = repeats, run = "^" .. class .. "*" }, after + (repeats and 1 or 0)
end

-- The class that must match the first character from items[index] on, if there is one; "$" for the end.
local function required_class(items, index)
  while items[index] and (items[index].kind == "open" or items[index].kind == "close") do index = index + 1 end
  local item = items[index]
  if item and item.kind == "end" then return "$" end
  return item and item.kind == "class" and (item.repeats or "+") == "+" and item.class or nil
end

local function disjoint(class, other)
  if other == "$" then return true end
  local set, other_set = members[class], members[other]
  for code = 0, 255 do
    if set[code] and other_set[code] then return false end
  end
  return true
end

-- The steps that `items` can take are at most factor * (length + 1) ^ degree.
local function worst_case(items)
  local degree, factor, can_fail_later, scans = items.anchored and 0 or 1, #items + 1.0, false, 0
  for index = #items, 1, -1 do
    local item = items[index]
    if item.repeats == "?" then
      factor = factor * 2
    elseif item.kind == "balanced" or item.kind == "again" then
      scans = 1
    elseif item.repeats and can_fail_later then -- with nothing after it, a repetition is never tried twice
      item.before = required_class(items, index + 1)
      -- Only one length can be followed by a character of a disjoint class, so the work adds up and does not multiply.
      if item.before and disjoint(item.class, item.before) then scans = 1 else degree = degree + 1 end
    end
    can_fail_later = can_fail_later or item.kind ~= "open" and item.kind ~= "close"
  end
  return factor, degree + scans
end

local function longest_subject(factor, degree, steps)
  if factor > steps then return -1 end
  return (steps / factor) ^ (1 / (degree > 1 and degree or 1)) - 1
end

local compiled = cache(function(pattern)
  local items = { anchored = sub(pattern, 1, 1) == "^" }
  local at, open = items.anchored and 2 or 1, 0
  while at <= #pattern do
    local item, after = parse_item(pattern, at)
    if item and item.length == UNFINISHED then open = open + 1 end
    if item and item.kind == "close" then open = open - 1 end
    if open < 0 then item, after = nil, "invalid pattern capture" end
    items[#items + 1] = item or { kind = "malformed", problem = after }
    if not item then break end
    at = after
  end
  local factor, degree = worst_case(items)
  items.quick = longest_subject(factor, degree, STEPS_WITHOUT_CHECKPOINT)
  items.bearable = longest_subject(factor, degree, most_steps)
  return items
end)

local function native_will_do(subject, pattern)
  local items = compiled[pattern]
  if #subject > items.bearable then return false end
  if #subject > items.quick then checkpoint() end
  return true
end

-- Matches items[index..] at `at`, and returns the position after the match. `state` holds the captures.
local function match_from(state, index, at)
  local subject, item = state.subject, state.items[index]
  if not item then return at end
  local kind = item.kind
  if kind == "class" then
    local repeats = item.repeats
    if repeats == "*" or repeats == "+" then
      local _, last = find(subject, item.run, at)
      if last - at > 1000 then checkpoint() end
      for after = last + 1, repeats == "+" and at + 1 or at, -1 do
        local result = match_from(state, index + 1, after)
        if result then return result end
      end
      return nil
    end
    local set = members[item.class]
    if repeats == "-" then
      local skip_to = item.class == "." and item.before ~= "$" and item.before
      while true do
        if skip_to then
          local from = at
          at = find(subject, skip_to, at)
          if (at or #subject) - from > 1000 then checkpoint() end
          if not at then return nil end
        end
        local result = match_from(state, index + 1, at)
        if result or not set[byte(subject, at) or -1] then return result end
        at = at + 1
      end
    end
    local fits = set[byte(subject, at) or -1]
    if not repeats then
      if fits then return match_from(state, index + 1, at + 1) end
      return nil
    end
    return fits and match_from(state, index + 1, at + 1) or match_from(state, index + 1, at)
  elseif kind == "open" then
    local level = state.level + 1
    if level > MOST_CAPTURES then error("too many captures") end
    state.level, state.starts[level], state.lengths[level] = level, at, item.length
    local result = match_from(state, index + 1, at)
    if not result then state.level = level - 1 end
    return result
  elseif kind == "close" then
    local level = state.level
    while state.lengths[level] ~= UNFINISHED do level = level - 1 end
    state.lengths[level] = at - state.starts[level]
    local result = match_from(state, index + 1, at)
    if not result then state.lengths[level] = UNFINISHED end
    return result
  elseif kind == "end" then
    return at > #subject and at or nil
  elseif kind == "frontier" then
    local set = members[item.class]
    if set[at > 1 and byte(subject, at - 1) or 0] or not set[byte(subject, at) or 0] then return nil end
    return match_from(state, index + 1, at)
  elseif kind == "balanced" then
    checkpoint()
    local _, last = find(subject, item.anchored, at)
    return last and match_from(state, index + 1, last + 1)
  elseif kind == "again" then
    local start, length = state.starts[item.index], state.lengths[item.index]
    if item.index < 1 or item.index > state.level or length == UNFINISHED then
      error("invalid capture index %" .. item.index)
    end
    if length < 0 or sub(subject, at, at + length - 1) ~= sub(subject, start, start + length - 1) then return nil end
    return match_from(state, index + 1, at + length)
  end
  error(item.problem)
end

local function new_state(subject, pattern)
  local items = compiled[pattern]
  local index = 1
  while items[index] and items[index].kind == "open" and index <= MOST_CAPTURES do index = index + 1 end
  local first = items[index]
  local required = first and first.kind == "class" and (first.repeats or "+") == "+" and not items.anchored
  return { subject = subject, items = items, starts = {}, lengths = {}, first_class = required and first.class }
end

-- The first match from `at` that does not end at `previous_end`: its start, and the position after it.
local function search(state, at, previous_end)
  while at <= #state.subject + 1 do
    if state.first_class then at = find(state.subject, state.first_class, at) end
    if not at then return nil end
    state.level = 0
    local after = match_from(state, 1, at)
    if after and after ~= previous_end then return at, after end
    if state.items.anchored then return nil end
    at = at + 1
  end
  return nil
end

local function capture(state, level, start, after)
  if level > state.level then
    if level > 1 then error("invalid capture index %" .. level .. " in replacement string") end
    return sub(state.subject, start, after - 1)
  end
  local from, length = state.starts[level], state.lengths[level]
  if length == UNFINISHED then error("unfinished capture") end
  return length == POSITION and from or sub(state.subject, from, from + length - 1)
end

-- With a `start`, a pattern that has no captures gives the whole match.
local function captures(state, start, after)
  local values, count = {}, start and state.level == 0 and 1 or state.level
  for level = 1, count do values[level] = capture(state, level, start, after) end
  return unpack(values, 1, count)
end

local function first_position(subject, init)
  if init == nil then return 1 end
  init = tointeger(init) or error("bad argument #3 (number has no integer representation)")
  return init > 0 and init or (init == 0 or init < -#subject) and 1 or #subject + init + 1
end

local function replacement(state, with, start, after)
  if type(with) == "string" then
    return (gsub(with, "%%(.?)", function(code)
      if code == "%" then return "%" end
      if code == "0" then return sub(state.subject, start, after - 1) end
      if not find(code, "%d") then error("invalid use of '%' in replacement string") end
      return capture(state, byte(code) - 48, start, after)
    end))
  end
  local value
  if type(with) == "table" then
    value = with[capture(state, 1, start, after)]
  else
    value = with(captures(state, start, after))
  end
  if value and type(value) ~= "string" and type(value) ~= "number" then
    error("invalid replacement value (a " .. type(value) .. ")")
  end
  return value or sub(state.subject, start, after - 1)
end

local stoppable = {}

-- Even a plain search takes the product of the two lengths, so a long one goes a window at a time.
local function find_plain(subject, text, init)
  if #subject * #text <= PLAIN_WINDOW_STEPS then return find(subject, text, init, true) end
  local window = PLAIN_WINDOW_STEPS // #text + 1
  for at = first_position(subject, init), #subject, window do
    checkpoint()
    local start, last = find(sub(subject, at, at + window + #text - 2), text, 1, true)
    if start then return at + start - 1, at + last - 1 end
  end
  return nil
end

function stoppable.find(subject, pattern, init)
  local state = new_state(subject, pattern)
  local start, after = search(state, first_position(subject, init))
  if not start then return nil end
  return start, after - 1, captures(state)
end

function stoppable.match(subject, pattern, init)
  local state = new_state(subject, pattern)
  local start, after = search(state, first_position(subject, init))
  if not start then return nil end
  return captures(state, start, after)
end

function stoppable.gmatch(subject, pattern, init)
  local state, at, previous_end = new_state(subject, pattern), first_position(subject, init), nil
  return function()
    local start, after = search(state, at, previous_end)
    if not start then return end
    at, previous_end = after, after
    return captures(state, start, after)
  end
end

function stoppable.gsub(subject, pattern, with, most)
  gsub("", "x", with, most) -- raises for a bad argument
  if type(with) == "number" then with = tostring(with) end
  most = most and tointeger(most) or huge
  local state, parts, at, previous_end, count = new_state(subject, pattern), {}, 1, nil, 0
  while count < most do
    local start, after = search(state, at, previous_end)
    if not start then break end
    count = count + 1
    parts[2 * count - 1], parts[2 * count] = sub(subject, at, start - 1), replacement(state, with, start, after)
    at, previous_end = after, after
    if state.items.anchored then break end
  end
  return concat(parts) .. sub(subject, at), count
end

local function install(name, native)
  local slow = stoppable[name]
  string[name] = function(subject, pattern, ...)
    if type(subject) == "number" then subject = tostring(subject) end
    if type(subject) ~= "string" or type(pattern) ~= "string" then
      local wrong = type(subject) ~= "string" and 1 or type(pattern) ~= "number" and 2
      if not wrong then return native(subject, pattern, ...) end
      local given = type((select(wrong, subject, pattern)))
      error("bad argument #" .. wrong .. " to '" .. name .. "' (string expected, got " .. given .. ")", 2)
    end
    if name == "gmatch" and byte(pattern) == 94 then pattern = "%" .. pattern end -- there, ^ is no anchor
    local init, plain = ...
    if name == "find" and (plain or not find(pattern, "[%^$*+?.(%[%%-]")) then
      return find_plain(subject, pattern, init)
    end
    if native_will_do(subject, pattern) then return native(subject, pattern, ...) end
    return slow(subject, pattern, ...)
  end
end

install("find", find)
install("match", match)
install("gmatch", gmatch)
install("gsub", gsub)
