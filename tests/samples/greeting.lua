-- Greets args.name
return "¡" .. args.name .. "!"
