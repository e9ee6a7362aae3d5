-- Makes sure that Lua code can be stopped, wherever it runs.
--
-- A count hook asks the server whether to stop. Once told to, it raises at every instruction of every coroutine, so
-- no pcall gets to retry. Lua switches hooks off in three places, and script code is kept out of each: a finalizer,
-- the message handler of an error that a hook raised, and the closing of a coroutine that a hook killed.
local must_stop = ...

local error, next, rawget, rawset, type, xpcall = error, next, rawget, rawset, type, xpcall
local setmetatable, force_metatable, metatable_of = setmetatable, debug.setmetatable, debug.getmetatable
local create, resume, close = coroutine.create, coroutine.resume, coroutine.close
local running, status, sethook, getinfo = coroutine.running, coroutine.status, debug.sethook, debug.getinfo

local PERIOD = 1000
local STOPPED = "the script was stopped"

local function weak_keys() return setmetatable({}, { __mode = "k" }) end

local stopped = false
local threads, killed, script_hooks, finalizers = weak_keys(), weak_keys(), weak_keys(), weak_keys()
threads[running()] = true

local hook

local function notice_stop()
  if not stopped and must_stop() then
    stopped = true
    for thread in next, threads do sethook(thread, hook, "", 1) end
  end
  return stopped
end

local function checkpoint()
  if notice_stop() then error(STOPPED, 0) end
end

function hook(event, line)
  if stopped or event == "count" and notice_stop() then
    killed[running()] = true
    error(STOPPED, 0)
  end
  local own = script_hooks[running()]
  if not own then return end
  if event == "count" then
    own.due = own.due - own.period
    if own.count <= 0 or own.due > 0 then return end
    own.due = own.count
  elseif getinfo(2, "S").short_src == "memscope" then
    return -- a line or a call of ours
  end
  return own.call(event, line)
end

local function hooked_coroutine(body)
  checkpoint() -- a tree of short-lived coroutines would never reach the hook's count
  local thread = create(body)
  threads[thread] = true
  sethook(thread, hook, "", PERIOD)
  return thread
end

coroutine.create = hooked_coroutine

function coroutine.close(thread)
  if killed[thread] then return false, STOPPED end
  return close(thread)
end

local function unwrapped(thread, was_suspended, ok, ...)
  if ok then return ... end
  local problem = ...
  if was_suspended and not killed[thread] and status(thread) == "dead" then
    local closed, replaced = close(thread)
    if not closed then problem = replaced end
  end
  error(problem, 0)
end

function coroutine.wrap(body)
  local thread = hooked_coroutine(body)
  return function(...) return unwrapped(thread, status(thread) == "suspended", resume(thread, ...)) end
end

function _G.xpcall(body, handler, ...)
  if type(handler) ~= "function" then return xpcall(body, handler) end
  return xpcall(body, function(problem)
    if stopped then return problem end
    return handler(problem)
  end, ...)
end

-- A script's hook rides on ours instead of replacing it.
function debug.sethook(...)
  checkpoint() -- setting a hook starts its count afresh
  local thread, call, mask, count = ...
  if type(thread) ~= "thread" then thread, call, mask, count = running(), ... end
  count = count or 0
  local period = count > 0 and count < PERIOD and count or PERIOD
  if call ~= nil and type(call) ~= "function" then error("bad argument to 'sethook' (function expected)", 2) end
  sethook(thread, hook, call and mask or "", period)
  script_hooks[thread] = call and { call = call, mask = mask, count = count, due = count, period = period }
end

function debug.gethook(thread)
  local own = script_hooks[thread or running()]
  if own then return own.call, own.mask, own.count end
  return nil
end

-- A stand-in is finalized in the object's place, and runs the object's __gc in a coroutine, where hooks work.
local stand_in = {
  __gc = function(self)
    local object = self[1]
    finalizers[object] = nil
    local finalize = rawget(metatable_of(object) or self, "__gc")
    if type(finalize) == "function" then resume(hooked_coroutine(finalize), object) end
  end,
}

local function keeping_finalizers_hooked(setmetatable)
  return function(object, ...)
    local metatable = ...
    local finalize = type(metatable) == "table" and type(object) == "table" and rawget(metatable, "__gc")
    if not finalize then return setmetatable(object, ...) end
    setmetatable(object, metatable_of(object)) -- raises if it is protected, while nothing has changed
    rawset(metatable, "__gc", nil)
    force_metatable(object, metatable)
    rawset(metatable, "__gc", finalize)
    finalizers[object] = finalizers[object] or force_metatable({ object }, stand_in)
    return object
  end
end

_G.setmetatable = keeping_finalizers_hooked(setmetatable)
debug.setmetatable = keeping_finalizers_hooked(force_metatable)

-- One instruction can copy hundreds of megabytes. Whatever does that also makes the collector run, so ask then too.
local each_collection = {}
function each_collection.__gc()
  setmetatable({}, each_collection)
  notice_stop()
end
setmetatable({}, each_collection)

local function begin_run()
  stopped = false
  for thread in next, threads do
    script_hooks[thread] = nil
    sethook(thread, hook, "", PERIOD)
  end
end

local function fall_silent() stopped = true end

-- The server ends a run by calling sethook itself: any Lua instruction would raise again.
return checkpoint, begin_run, sethook, fall_silent
