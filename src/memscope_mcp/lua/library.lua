-- Fits the standard library to life inside a server, and returns the globals that scripts see.
local read_only, checkpoint, write_output, exit, environment_read = ...

local error, next, select, tostring, type = error, next, select, tostring, type
local load, rep, move, pack, getenv, tointeger = load, string.rep, table.move, table.pack, os.getenv, math.tointeger

local globals = {}

-- These two can loop for years without allocating anything.
function string.rep(text, count, separator)
  if text == "" and (separator or "") == "" and tointeger(count) then return "" end
  return rep(text, count, separator)
end

function table.move(source, first, last, to, destination)
  local from, till, at = tointeger(first), tointeger(last), tointeger(to)
  if not (from and till and at) or till + 0.0 - from < 1e6 then return move(source, first, last, to, destination) end
  if destination == nil then destination = source end
  local begin, finish, step = from, till, 1
  if destination == source and at > from and at <= till then begin, finish, step = till, from, -1 end
  for index = begin, finish, step do destination[at + (index - from)] = source[index] end
  return destination
end

function os.exit(code)
  exit((code == nil or code == true) and 0 or tointeger(code) or 1)
  checkpoint()
end

function os.getenv(name)
  environment_read()
  return getenv(name)
end

-- What a script writes to its standard output joins what it prints.
local stdout, default_output = io.stdout, io.output
local file_metatable = getmetatable(stdout)
local write = file_metatable.__index.write

local function write_file(file, ...)
  if file ~= stdout then return write(file, ...) end
  local parts = pack(...)
  for index = 1, parts.n do
    local part = parts[index]
    if type(part) ~= "string" and type(part) ~= "number" then
      error("bad argument #" .. index .. " to 'write' (string expected, got " .. type(part) .. ")", 2)
    end
    write_output(tostring(part))
  end
  return file
end

file_metatable.__index.write = write_file
file_metatable.__metatable = { __index = file_metatable.__index, __name = "FILE*" } -- without the real __gc
function io.write(...) return write_file(default_output(), ...) end

function _G.load(chunk, name, mode, ...)
  if read_only then mode = "t" end
  if select("#", ...) == 0 then return load(chunk, name, mode, globals) end
  return load(chunk, name, mode, ...)
end

local loadfile, find_module, setupvalue = loadfile, package.searchers[2], debug.setupvalue

local function load_file(path, mode, ...)
  if select("#", ...) == 0 then return loadfile(path, mode, globals) end
  return loadfile(path, mode, ...)
end

_G.loadfile = load_file

function _G.dofile(path)
  local chunk, problem = load_file(path)
  return (chunk or error(problem, 0))()
end

package.searchers[2] = function(name)
  local loader, path = find_module(name)
  if type(loader) == "function" then setupvalue(loader, 1, globals) end
  return loader, path
end

python, package.loaded.python = nil, nil
if read_only then
  io, debug, package, require, dofile, _G.loadfile = nil
  os = { clock = os.clock, date = os.date, difftime = os.difftime, exit = os.exit, time = os.time }
end

-- lupa looks up debug.traceback in the state's own globals with no protection, so a script that made its globals
-- strict would abort the server. Scripts get a table of their own.
local real = _G
for name, value in next, real do globals[name], real[name] = value, nil end
globals._G = globals
if globals.package then globals.package.loaded._G = globals end

-- One script's io.output must not swallow what the next one writes.
return globals, function() default_output(stdout) end
