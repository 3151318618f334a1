-- A sysbench script in which MariaDB adds one to each number.
function thread_init()
  connection, number = sysbench.sql.driver():connect(), 0
end

function event()
  number = number + 1
  assert(tonumber(connection:query_row("select " .. number .. " + 1")) == number + 1)
end

function thread_done()
  connection:disconnect()
end
