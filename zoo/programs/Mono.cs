using System;
using System.Diagnostics;
using System.IO;
using System.Linq;
using System.Runtime.InteropServices;
using System.Threading;

// What the mono plugin finds and freezes. Nothing reads its mood.
class Mascot {
    public static Mascot Current = new Mascot(0);
    public int number, mood;
    public string name;

    public Mascot(int number) {
        this.number = number;
        name = number.ToString();
    }
}

static class Program {
    // These make each collection take a while.
    static readonly string[] kept = Enumerable.Range(0, 200000).Select(number => number.ToString()).ToArray();

    static void Check(bool isRight, string what) {
        if (!isRight) Console.Error.WriteLine("wrong " + what);
    }

    static void Heap() {
        var rows = Enumerable.Range(0, 2000).Select(number => number.ToString()).ToList();
        Mascot.Current = new Mascot(Mascot.Current.number + 1);
        GC.Collect();
        Check(Mascot.Current.name == Mascot.Current.number.ToString(), "name of the mascot");
        Check(rows.Sum(text => int.Parse(text)) == 1999000 && kept[123456] == "123456", "texts after a collection");
    }

    // The collector stops threads with a signal, which so often finds the main thread inside malloc.
    static void Malloc() {
        var blocks = new IntPtr[50];
        for (int pass = 0; pass < 6000; pass++) {
            for (int number = 0; number < blocks.Length; number++) {
                blocks[number] = Marshal.AllocHGlobal(2000 + number);
                Marshal.WriteInt32(blocks[number], number);
            }
            for (int number = 0; number < blocks.Length; number++) {
                Check(Marshal.ReadInt32(blocks[number]) == number, "contents of a native block");
                Marshal.FreeHGlobal(blocks[number]);
            }
        }
    }

    static void Io() {
        var data = new byte[1 << 16];
        new Random().NextBytes(data);
        File.WriteAllBytes("data", data);
        Check(File.ReadAllBytes("data").SequenceEqual(data), "contents of a file");
    }

    // Mono turns the fault into an exception. So large a stack empties the C library's cache of stacks,
    // and then starting any thread takes the allocator's lock.
    static void Threads() {
        string missing = null;
        int length = 0;
        var thread = new Thread(() => {
            try {
                length = missing.Length;
            } catch (NullReferenceException) {
                length = -1;
            }
        }, 48 << 20);
        thread.Start();
        thread.Join();
        Check(length == -1, "exception on another thread");
    }

    static volatile bool isEnding;

    static void Repeat(string name, Action job) {
        while (!isEnding) {
            job();
            Console.Error.WriteLine("round " + name);
            Thread.Sleep(10);
        }
    }

    // The jobs end first, since Environment.Exit can deadlock with a collection, also in a program that is left alone.
    static int Main() {
        new Thread(() => {
            Console.Error.WriteLine("pid " + Process.GetCurrentProcess().Id);
            Console.In.Read();
            isEnding = true;
        }).Start();
        new Thread(() => Repeat("heap", Heap)).Start();
        new Thread(() => Repeat("io", Io)).Start();
        new Thread(() => Repeat("threads", Threads)).Start();
        new Thread(() => Repeat("timer", () => Thread.Sleep(500))).Start();
        Repeat("malloc", Malloc);
        return 7;
    }
}
